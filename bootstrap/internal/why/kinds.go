package why

import (
	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
)

var kinds = []Kind{
	{"Deployment", "deployments", true, []string{"deploy"}, explainer(func(s *Snapshot) List[*appsv1.Deployment] { return s.Deployments }, (*Snapshot).Deployment)},
	{"ReplicaSet", "replicasets", true, []string{"rs"}, explainer(func(s *Snapshot) List[*appsv1.ReplicaSet] { return s.ReplicaSets }, (*Snapshot).ReplicaSet)},
	{"StatefulSet", "statefulsets", true, []string{"sts"}, explainer(func(s *Snapshot) List[*appsv1.StatefulSet] { return s.StatefulSets }, (*Snapshot).StatefulSet)},
	{"DaemonSet", "daemonsets", true, []string{"ds"}, explainer(func(s *Snapshot) List[*appsv1.DaemonSet] { return s.DaemonSets }, (*Snapshot).DaemonSet)},
	{"Job", "jobs", true, nil, explainer(func(s *Snapshot) List[*batchv1.Job] { return s.Jobs }, (*Snapshot).Job)},
	{"Pod", "pods", true, []string{"po"}, explainer(func(s *Snapshot) List[*corev1.Pod] { return s.Pods }, (*Snapshot).Pod)},
	{"Service", "services", true, []string{"svc"}, explainer(func(s *Snapshot) List[*corev1.Service] { return s.Services }, (*Snapshot).Service)},
	{
		"PersistentVolumeClaim", "persistentvolumeclaims", true, []string{"pvc", "claim"},
		explainer(func(s *Snapshot) List[*corev1.PersistentVolumeClaim] { return s.Claims }, (*Snapshot).Claim),
	},
	{"Node", "nodes", false, []string{"no"}, explainer(func(s *Snapshot) List[*corev1.Node] { return s.Nodes }, (*Snapshot).Node)},
	{"Namespace", "namespaces", false, []string{"ns"}, explainer(func(s *Snapshot) List[*corev1.Namespace] { return s.Namespaces }, (*Snapshot).Namespace)},
}
