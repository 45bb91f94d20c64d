"""Runs `petdino serve` and mock servers on loopback ports, in a thread or as a process."""

import os
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager

import httpx2
import uvicorn

from petdino_cli.listener import create_listener
from petdino_serve.api import create_app
from petdino_serve.limits import Limits
from petdino_serve.service import DetectionService


def wait_until(predicate, timeout=60, interval=0.005):
    deadline = time.monotonic() + timeout
    while not predicate():
        assert time.monotonic() < deadline, f"the condition did not hold within {timeout} s"
        time.sleep(interval)


def make_client(url):
    return httpx2.Client(base_url=url, trust_env=False, timeout=600)


@contextmanager
def run_app(app):
    """Yield the URL of an ASGI application."""
    with create_listener(0) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        server = uvicorn.Server(uvicorn.Config(app, log_level="critical", timeout_graceful_shutdown=1))
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            yield url
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def run_server(detector, prompts=None, *, thresholds=None, token=None, label_studio=None, **limits):
    """Yield a client of a server in this process. Its `scheduler_queue` holds the jobs that wait for the model."""
    service = DetectionService(detector, prompts, thresholds or {}, Limits(**limits))
    with closing(service), run_app(create_app(service, token, label_studio)) as url, make_client(url) as client:
        client.scheduler_queue = service._scheduler._queue
        yield client


@contextmanager
def start_server_process(*options, **environment):
    """Yield the process of `petdino serve` and its URL."""
    command = [sys.executable, "-m", "petdino_cli", "serve", "--port", "0", *map(str, options)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | environment) as process:
        try:
            yield process, process.stdout.readline().split()[-1]
        finally:
            process.terminate()
