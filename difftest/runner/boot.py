"""Where a worker starts: boot.py SYS_PATH REQUESTS REPLIES LIFELINE. A fork server has two descriptors."""

import faulthandler
import gc
import json
import os
import resource
import signal
import sys
from importlib.machinery import SourceFileLoader


def watch(lifeline: int) -> None:
    """Kill this process group when the supervisor's end of the pipe closes, however the supervisor died.

    A process of its own does this, because a hung kernel may never let another thread run.
    """
    if os.fork() == 0:
        os.closerange(0, lifeline)
        os.closerange(lifeline + 1, 1024)
        os.read(lifeline, 1)
        os.killpg(0, signal.SIGKILL)
    os.close(lifeline)


def cache_only_installed_bytecode() -> None:
    """Cached bytecode misses an edit that keeps a file's size and second, so leave none for kernels.

    uv compiles nothing when it installs, and each worker would take seconds over torch's compiler.
    """
    from difftest.adapter.sources import in_site_packages

    write = SourceFileLoader.set_data

    def write_if_installed(loader: SourceFileLoader, path: str, data: bytes, **options: int) -> None:
        if in_site_packages(path):
            write(loader, path, data, **options)

    SourceFileLoader.set_data = write_if_installed  # type: ignore[assignment]


def work(requests: int, replies: int, lifeline: int) -> None:
    # A kernel's children must not hold the pipes open.
    os.set_inheritable(requests, False)
    os.set_inheritable(replies, False)
    with os.fdopen(requests, "rb") as request_pipe, os.fdopen(replies, "wb") as reply_pipe:
        watch(lifeline)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        faulthandler.enable(all_threads=False)
        from difftest.adapter import pin
        from difftest.runner.server import serve

        cache_only_installed_bytecode()
        pin.install()
        serve(request_pipe, reply_pipe)


def main() -> None:
    sys.path[:] = json.loads(sys.argv[1])
    descriptors = list(map(int, sys.argv[2:]))
    del sys.argv[1:]  # A kernel's file may parse the command line.
    if len(descriptors) == 3:
        work(*descriptors)
    else:
        gc.disable()  # Importing torch makes a great many objects, and little garbage.
        import difftest.runner.server  # noqa: F401
        from difftest.runner.fork_server import serve_forks

        gc.freeze()  # Otherwise each fork's collector would walk them, and so copy them.
        gc.enable()
        serve_forks(descriptors[0], descriptors[1], work)


if __name__ == "__main__":
    main()
