"""Wire formats, translated to and from `Api.call`. They import no web framework."""
