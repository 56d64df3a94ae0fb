"""Environment switches that stop dependencies from calling outside hosts."""

import os

OPT_OUTS = {
    "DO_NOT_TRACK": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "ORT_DISABLE_TELEMETRY": "1",
    "OPENVINO_TELEMETRY_OPTOUT": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    # Under `uv run`, Ray would copy the working directory, photos included, to its workers.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    # Or a late call from a thread would start a new Ray, without the precautions of workers/cluster/runtime.py.
    "RAY_ENABLE_AUTO_CONNECT": "0",
    # Set to "false" to let boto3 use an EC2 instance role.
    "AWS_EC2_METADATA_DISABLED": "true",
}


def cluster_address() -> str | None:
    """The Ray cluster to join, or None where a private one is to be started."""
    address = os.environ.get("RAY_ADDRESS", "")
    return None if address in ("", "local") else address


def opt_out() -> None:
    """Apply each switch that the user has not set."""
    for name, value in OPT_OUTS.items():
        os.environ.setdefault(name, value)
    # A company's proxy would otherwise be sent the photos and keys that are meant for a server on this machine.
    direct = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    if direct != "*" and any(name.lower() in ("http_proxy", "https_proxy", "all_proxy") for name in os.environ):
        hosts = dict.fromkeys([*filter(None, direct.split(",")), "localhost", "127.0.0.1", "::1"])
        os.environ.update(dict.fromkeys(("no_proxy", "NO_PROXY"), ",".join(hosts)))
    if not cluster_address():
        # Despite its name, this is what keeps a local Ray on loopback on Linux.
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
