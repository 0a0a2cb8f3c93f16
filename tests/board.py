"""Reads event files as TensorBoard does: with its own reader, or through its own server."""

import json
import re
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.parse
import urllib.request
from contextlib import contextmanager
from pathlib import Path

from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray


class Run:
    def __init__(self, folder):
        self.reader = EventAccumulator(str(folder), size_guidance={"tensors": 0})
        self.reader.Reload()

    def tags(self, plugin="scalars"):
        if plugin not in self.reader.ActivePlugins():
            return set()
        return set(self.reader.PluginTagToContent(plugin))

    def points(self, tag):
        return [(e.step, make_ndarray(e.tensor_proto).tolist()) for e in self.reader.Tensors(tag)]

    def steps(self, tag):
        return [step for step, _ in self.points(tag)]

    def values(self, tag):
        return [value for _, value in self.points(tag)]


class Server:
    def __init__(self, url):
        self.url = url
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def get(self, route, body=None, **query):
        url = f"{self.url}data/plugin/{route}?{urllib.parse.urlencode(query)}"
        data = body and json.dumps(body).encode()
        request = urllib.request.Request(url, data, {"Content-Type": "text/plain"})
        with self._opener.open(request, timeout=30) as response:
            return json.load(response)

    def points(self, run, tag):
        return [(step, value) for _, step, value in self.get("scalars/scalars", run=run, tag=tag)]

    def wait(self, is_loaded):
        deadline = time.monotonic() + 60
        while time.monotonic() < deadline:
            try:
                if is_loaded():
                    return
            except urllib.error.HTTPError:
                pass
            time.sleep(0.2)
        raise TimeoutError("TensorBoard did not load what the test waits for")


@contextmanager
def serve(folder, *, load_fast):
    command = [sys.executable, "-m", "tensorboard.main", f"--logdir={folder}", "--port=0"]
    command += ["--host=127.0.0.1", f"--load_fast={str(load_fast).lower()}", "--reload_interval=1"]
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(command, stdout=log, stderr=log)
        try:
            while not (url := re.search(r"http://127\S+/", Path(log.name).read_text())):
                assert process.poll() is None, Path(log.name).read_text()
                time.sleep(0.1)
            yield Server(url[0])
        finally:
            process.terminate()
            process.wait()
