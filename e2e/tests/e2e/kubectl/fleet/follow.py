"""Lists and watches Deployments as any user of the official client does, and prints each event as a line of JSON."""

import json
import sys
import time

from kubernetes import client, config, watch
from urllib3.exceptions import HTTPError


def show(event, deployment):
    metadata = deployment.metadata
    print(json.dumps([metadata.namespace, f"{event} {metadata.name} {deployment.spec.replicas}"]), flush=True)


def main():
    config.load_kube_config(context="fleet")
    deployments = client.AppsV1Api().list_deployment_for_all_namespaces
    listed = deployments()
    for deployment in listed.items:
        show("LISTED", deployment)

    version = listed.metadata.resource_version
    while True:
        try:
            for event in watch.Watch().stream(deployments, resource_version=version):
                show(event["type"], event["object"])
                version = event["object"].metadata.resource_version
        except (HTTPError, client.ApiException) as error:
            # A 410 would call for a new list, so it ends the program, as any other refusal does.
            if isinstance(error, client.ApiException) and error.status not in (0, 502, 503):
                raise
            print(f"resuming from {version}: {error!r}", file=sys.stderr, flush=True)
            time.sleep(0.1)


if __name__ == "__main__":
    main()
