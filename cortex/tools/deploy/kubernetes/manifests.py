"""From a target to the YAML for all that it holds."""

from collections import Counter
from collections.abc import Iterator

from cortex.config.options import LoadOptions
from cortex.config.selection import api_names, traffic_splitters
from cortex.config.target import locate
from cortex.config.validation import normal_keys
from cortex.lib.errors import SpecError
from cortex.lib.log import logger
from cortex.lib.storage.cache import DownloadCache
from cortex.lib.storage.stores import Stores
from cortex.lib.wording import listing, quote
from cortex.tools.deploy.apis import WrittenApi, read_apis
from cortex.tools.deploy.kubernetes.notes import notes
from cortex.tools.deploy.kubernetes.objects import Object, as_yaml
from cortex.tools.deploy.kubernetes.options import ClusterOptions
from cortex.tools.deploy.kubernetes.plan import plan_of
from cortex.tools.deploy.kubernetes.routes import read_splitter, route
from cortex.tools.deploy.kubernetes.workloads import workloads


def manifests(load: LoadOptions, options: ClusterOptions) -> str:
    """Raises StartError."""
    objects = list(_objects(load, options))
    counts = Counter((each["kind"], each["metadata"]["name"]) for each in objects)
    for kind, name in (key for key, count in counts.items() if count > 1):
        raise SpecError(f"two APIs would have a {kind} named {quote(name)}; rename one")
    for each in objects:
        each["metadata"]["namespace"] = options.namespace
        if each["kind"] == "CronJob":
            where = f" --namespace {options.namespace}" if options.namespace else ""
            name = each["metadata"]["name"]
            command = f"kubectl create job {name}-$(date +%s) --from cronjob/{name}{where}"
            logger.info("to run the task: %s", command)
    return as_yaml(objects)


def _objects(load: LoadOptions, options: ClusterOptions) -> Iterator[Object]:
    cache = DownloadCache(load.cache_dir, Stores())
    target = locate(load.target, cache, load.variables)
    document = target.document
    splitters = {
        path: keys
        for path, keys in traffic_splitters(document).items()
        if not options.job and load.api in (None, str(normal_keys(keys).get("name")))
    }
    apis = []
    if api_names(document) or not splitters:
        only = None if splitters else load.api
        apis = read_apis(target, only, load.variables, options.variables)
    if options.job:
        _check_job(apis, options.job.output)
    for api in () if splitters and load.api else apis:
        plan = plan_of(api, options, cache)
        for note in notes(plan):
            logger.warning("%s: %s", api.spec.name, note)
        yield from workloads(plan)
    kinds = {api.spec.name: api.spec.kind for api in apis}
    for path, keys in splitters.items():
        yield route(read_splitter(document, path, keys, kinds), options.gateway)


def _check_job(apis: list[WrittenApi], output: str | None) -> None:
    if len(apis) > 1:
        names = listing([api.spec.name for api in apis])
        raise SpecError(f"--job is for one API; choose among {names} with --api NAME")
    if apis[0].spec.kind == "task" and output:
        raise SpecError("--job: a task has no --input or --output; give it --config")
    if apis[0].spec.kind != "task" and not output:
        raise SpecError("--job: give both --input and --output")
