"""sdrt serve"""

import argparse
import contextlib
import dataclasses
import functools
import logging
import os
import socket
from collections.abc import Iterator
from typing import TYPE_CHECKING

from sdrt.cli import common, flags, ray_flags, runtime_flags, sdcpp_flags
from sdrt.declarations import checking
from sdrt.errors import SettingError

if TYPE_CHECKING:
    from sdrt.server.library import Library
    from sdrt.server.pool import AnyWorker

_NUMBERS = {  # the default, the least value, and the meaning of each
    "max_queue": (16, 0, "jobs that may wait"),
    "max_side": (4096, 1, "pixels of a picture's side"),
    "max_batch": (16, 1, "pictures in a request"),
    "keep_seconds": (3600, 1, "for how long a job's pictures can be fetched"),
    "keep_mib": (1024, 1, "the memory for those pictures"),
    "grace_seconds": (25, 0, "how long running jobs may go on after SIGTERM"),
}


def add_to(commands: common.Commands) -> None:
    summary = "keep a model loaded behind a page and the routes of sdrt, OpenAI and A1111"
    usage = "%(prog)s -m MODEL [flags] [settings, for requests that do not say]"
    parser = common.add_command(commands, "serve", summary, run, usage=usage)
    flags.add_model_flags(parser)
    add = parser.add_argument
    add("--host", "--listen-ip", "-l", default="127.0.0.1", help="any but loopback needs a key (default: %(default)s)")
    add("--port", "--listen-port", type=int, default=1234, help="0 takes a free one (default: %(default)s)")
    add("--api-key", help="what clients must send (default: $SDRT_API_KEY, which other users cannot see)")

    service = parser.page("service", "limits, names, logging, stopping and several GPUs")
    add = service.add_argument
    add("--allow-host", action="append", default=[], metavar="NAME", help="a name by which clients reach this machine")
    add("--allow-origin", action="append", default=[], metavar="URL", help="a site whose pages may call the server")
    add("--fd", type=int, metavar="N", help="a listening socket from a supervisor, in place of --host and --port")
    for name, (default, _, meaning) in _NUMBERS.items():
        add(_flag(name), type=int, default=default, metavar="N", help=f"{meaning} (default: {default})")
    add("--log-prompts", action="store_true", help="put each job's prompt in its line of the log")
    flags.add_warm_up_flag(add)
    ray_flags.add_to(add)
    flags.add_setting_flags(parser)
    flags.add_runtime_flags(parser)
    sdcpp_flags.add_idle_flags(flags.page(parser, "sdcpp"))


def run(arguments: argparse.Namespace) -> None:
    common.require_extra("serve", "fastapi", "uvicorn", "python_multipart", "prometheus_client")
    from sdrt.server import app, lifetime, monitoring, orders, service

    ray_flags.check(arguments)
    for name, (_, least, _) in _NUMBERS.items():
        if getattr(arguments, name) < least:
            raise SettingError(f"{_flag(name)} must be at least {least}")
    limits = service.Limits(**flags.values_of(arguments, (x.name for x in dataclasses.fields(service.Limits))))
    defaults = checking.check(flags.setting_values(arguments))
    start = orders.Start(defaults, arguments.warm_up, functools.partial(sdcpp_flags.check_model_args, arguments))
    key = arguments.api_key or os.environ.get("SDRT_API_KEY")

    with _listener(arguments, has_key=bool(key)) as listener, _workers(arguments) as (library, workers):
        host, port = listener.getsockname()[:2]
        url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        logging.getLogger("sdrt.server").info("loading, and listening at %s", url)
        announce = functools.partial(print, f"serving {common.printable(library.first)} at {url}", flush=True)
        served = service.Service(library, workers, start, limits, monitoring.Monitor(arguments.log_prompts))
        with contextlib.closing(served.pool):
            routes = app.make_app(served, key, [arguments.host, *arguments.allow_host], arguments.allow_origin)
            lifetime.Server(routes, served, arguments.grace_seconds, announce).run([listener])
        if served.pool.start_error:
            raise served.pool.start_error


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _listener(arguments: argparse.Namespace, has_key: bool) -> socket.socket:
    from sdrt.server import guard, lifetime

    inherited = None if arguments.fd is None else lifetime.inherit(arguments.fd)
    host = inherited.getsockname()[0] if inherited else arguments.host
    if not has_key and not guard.is_loopback(host):
        raise SettingError(f"anyone who can reach {host!r} could use this machine; give an --api-key")
    return inherited or lifetime.listen(host, arguments.port)


@contextlib.contextmanager
def _workers(arguments: argparse.Namespace) -> Iterator[tuple["Library", list["AnyWorker"]]]:
    """Yield the library that requests are checked against, and the workers."""
    from sdrt.server.orders import Worker
    from sdrt.server.ray_workers import RayWorker

    if arguments.ray is None:
        library = _library(arguments)
        yield library, [Worker(library)]
        return
    library = _library(common.changed(arguments, device=["cpu"]))
    if arguments.update:  # here, and not by every worker at once
        library.load(library.first).close()
    make_library = functools.partial(_library_in_worker, arguments, os.getcwd())
    with ray_flags.joined(arguments) as cluster:
        yield library, [RayWorker(cluster, share, make_library) for share in cluster.shares]


def _library(arguments: argparse.Namespace) -> "Library":
    from sdrt.server.library import Library

    options = flags.folder_options(arguments) | runtime_flags.options(arguments)
    return Library(flags.chosen_model(arguments), flags.part_options(arguments), options)


def _library_in_worker(arguments: argparse.Namespace, folder: str, threads: int | None) -> "Library":
    return _library(ray_flags.in_worker(arguments, folder, threads))
