"""Drives a cluster that runs the example with the official Python client, which is strict about required fields."""
import sys

from kubernetes import client, config, stream, watch

config.load_kube_config(sys.argv[1])
core = client.CoreV1Api()

client.AppsV1Api().list_deployment_for_all_namespaces()
client.DiscoveryV1Api().list_endpoint_slice_for_all_namespaces()
client.VersionApi().get_code()
core.list_event_for_all_namespaces()
core.list_node()
core.list_service_for_all_namespaces()
pods = core.list_namespaced_pod("default", label_selector="app=web").items
print("listed", len(pods))

version = core.list_namespaced_config_map("default").metadata.resource_version
for name in ("first", "second"):
    core.create_namespaced_config_map("default", {"metadata": {"name": name}})
for _ in range(2):  # each watch takes one event, and the next resumes from it
    event = next(watch.Watch().stream(core.list_namespaced_config_map, "default", resource_version=version, timeout_seconds=30))
    version = event["object"].metadata.resource_version
    print("watched", event["type"], event["object"].metadata.name)

print("ran", stream.stream(core.connect_get_namespaced_pod_exec, pods[0].metadata.name, "default",
                           command=["demo", "echo", "from", "python"], stdout=True, stderr=True))
