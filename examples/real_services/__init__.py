"""The trip against servers that others wrote: `python -m examples.real_services`."""

PACKAGES = ["aiosmtpd", "localstripe", "radicale", "httpx", "vobject"]
INSTALL = "python -m pip install -r examples/real_services/requirements.txt"
