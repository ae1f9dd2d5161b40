apiVersion: v1
kind: ConfigMap
metadata:
  name: kubeadm-config
  namespace: kube-system
data:
  ClusterConfiguration: {{yaml .Cluster | indent}}
  KermoConfiguration: {{yaml .Cluster.Kermo | indent}}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: kubelet-config
  namespace: kube-system
data:
  kubelet: {{yaml .Kubelet | indent}}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: cluster-info
  namespace: kube-public
data:
  kubeconfig: {{indent .ClusterInfo}}
