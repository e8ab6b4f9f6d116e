"""Command-line options that several benchmarks take."""

import argparse


def add_list(parser, flag, choices, purpose):
    def some_of(text):
        if unknown := set(text.split(",")) - set(choices):
            problem = f"expected some of {','.join(choices)}, got {','.join(sorted(unknown))}"
            raise argparse.ArgumentTypeError(problem)
        return [choice for choice in choices if choice in text.split(",")]

    text = f"{purpose} Default: {', '.join(choices)}."
    parser.add_argument(flag, type=some_of, default=list(choices), metavar="A,B", help=text)


def count(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected at least 1, got {text}")
    return int(text)
