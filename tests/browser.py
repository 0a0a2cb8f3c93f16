"""Headless Chromium, for looking at TensorBoard as a user does."""

import os
import shutil
from contextlib import contextmanager
from unittest import mock

import pytest
from selenium import webdriver

QUIET = "background-networking component-update sync quic gpu"


@contextmanager
def chromium(width=1400, height=900):
    browser = shutil.which("chromium") or shutil.which("chromium-browser")
    if not browser or not (driver := shutil.which("chromedriver")):
        pytest.skip("No browser is installed: this test needs chromium and chromedriver on PATH.")
    options = webdriver.ChromeOptions()
    options.binary_location = browser
    flags = ["headless", "no-first-run", "no-proxy-server", f"window-size={width},{height}"]
    flags += ["host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    flags += [f"disable-{each}" for each in QUIET.split()] + ["no-sandbox"] * (os.geteuid() == 0)
    for flag in flags:
        options.add_argument(f"--{flag}")
    with (
        mock.patch.dict(os.environ, no_proxy="*", NO_PROXY="*"),
        webdriver.Chrome(options, webdriver.ChromeService(driver)) as page,
    ):
        yield page
