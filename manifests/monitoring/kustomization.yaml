# kubectl apply -k manifests/monitoring
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: kermo-monitoring
resources:
  - rbac.yaml
  - server.yaml
configMapGenerator:
  - name: prometheus
    files: [prometheus.yml, alerts.yml]
