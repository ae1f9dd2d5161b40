// Package explain answers why a pod is where it is, or nowhere. It reads the cluster once, with the
// caller's credentials, runs the scheduler's own rules on it, and writes nothing.
package explain

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"kermo.dev/scheduler/internal/live"
	"kermo.dev/scheduler/internal/place"
	"kermo.dev/staging/kube"
)

// An Answer is what `-o json` prints. Fields may be added to it, but not changed.
type Answer struct {
	Namespace string `json:"namespace"`
	Name      string `json:"name"`
	Profile   string `json:"profile"`
	// BoundTo is the pod's node. The rest then describes the choice as if it were made again now.
	BoundTo string `json:"boundTo,omitempty"`
	// Fits is set if no obstacle stands in the way and at least one node fits.
	Fits bool `json:"fits"`
	// Obstacles keep the pod from every node, whatever the nodes are like.
	Obstacles  []string    `json:"obstacles,omitempty"`
	Preemption *Preemption `json:"preemption,omitempty"`
	// Nodes that fit come first, the best first. The others follow, the closest first.
	Nodes []place.Judgement `json:"nodes"`
	// Notes say where the answer may differ from the running scheduler's.
	Notes []string `json:"notes,omitempty"`
}

// Preemption is how room can be made. Without victims, it is being made already.
type Preemption struct {
	Node    string   `json:"node"`
	Victims []string `json:"victims,omitempty"`
}

// Pod explains one pod by the given profiles.
func Pod(ctx context.Context, conn *kube.Conn, profiles []*place.Profile, namespace, name string) (*Answer, error) {
	pods := kube.For[corev1.Pod](conn)
	obj, err := pods.In(namespace).Get(ctx, name)
	if err != nil {
		return nil, fmt.Errorf("reading pod %s in namespace %s: %w", name, namespace, err)
	}
	answer := &Answer{Namespace: namespace, Name: name, Profile: cmp.Or(obj.Spec.SchedulerName, corev1.DefaultSchedulerName), BoundTo: obj.Spec.NodeName}
	if !slices.ContainsFunc(profiles, func(p *place.Profile) bool { return p.Name == answer.Profile }) {
		standIn := *profiles[0]
		answer.note("the pod asks for the scheduler %q, and stays Pending unless one of that name runs; this answer uses the rules of %q (see --config)", answer.Profile, standIn.Name)
		standIn.Name = answer.Profile
		profiles = append(slices.Clip(profiles), &standIn)
	}
	cluster := place.NewCluster(profiles)
	for _, feed := range live.Feeds(conn) {
		if err := feed.Load(ctx, cluster); feed.Resource != "nodes" && (apierrors.IsForbidden(err) || apierrors.IsNotFound(err)) {
			answer.note("%s could not be listed, so this answer takes it that there are none", feed.Resource)
		} else if err != nil {
			return nil, fmt.Errorf("listing %s: %w", feed.Resource, err)
		}
	}
	_, err = pods.Each(ctx, live.UnfinishedPods, func(other *corev1.Pod) {
		switch {
		case other.UID == obj.UID:
		case other.Spec.NodeName != "":
			cluster.Place(cluster.AddPod(other), other.Spec.NodeName)
		case other.Status.NominatedNodeName != "":
			cluster.Nominate(cluster.AddPod(other), other.Status.NominatedNodeName)
		}
	})
	if err != nil {
		return nil, fmt.Errorf("listing the pods of all namespaces, which take up the nodes' room: %w", err)
	}
	answer.judge(cluster, obj)
	return answer, nil
}

func (a *Answer) note(format string, args ...any) {
	a.Notes = append(a.Notes, fmt.Sprintf(format, args...))
}

func (a *Answer) judge(cluster *place.Cluster, obj *corev1.Pod) {
	pod := cluster.AddPod(obj)
	if a.BoundTo == "" {
		cluster.Nominate(pod, obj.Status.NominatedNodeName)
	}
	judgements, obstacle := cluster.Explain(pod)
	a.Nodes = append([]place.Judgement{}, judgements...)
	slices.SortFunc(a.Nodes, func(x, y place.Judgement) int {
		return cmp.Or(cmp.Compare(distance(x), distance(y)), cmp.Compare(y.Total, x.Total), strings.Compare(x.Node, y.Node))
	})
	if obstacle != "" {
		a.Obstacles = append(a.Obstacles, obstacle)
	}
	for _, gate := range obj.Spec.SchedulingGates {
		a.Obstacles = append(a.Obstacles, fmt.Sprintf("it has the scheduling gate %s, which whoever set it must remove", gate.Name))
	}
	if a.BoundTo == "" && pod.Terminating() {
		a.Obstacles = append(a.Obstacles, "it is being deleted")
	}
	if len(a.Nodes) == 0 {
		a.Obstacles = append(a.Obstacles, "the cluster has no nodes")
	}
	a.Fits = a.Obstacles == nil && a.Nodes[0].Fits
	if a.Fits || a.Obstacles != nil || a.BoundTo != "" {
		return
	}
	if verdict := cluster.Choose(pod); verdict.Nominated != "" {
		a.Preemption = &Preemption{Node: verdict.Nominated}
		for _, victim := range verdict.Victims {
			a.Preemption.Victims = append(a.Preemption.Victims, victim.Namespace+"/"+victim.Name)
		}
	}
}

// distance is how far a node is from fitting: 1 for each rule that it fails, and up to 1 more by how much.
func distance(j place.Judgement) (sum float64) {
	for _, f := range j.Findings {
		sum += 1 + f.Shortfall
	}
	return sum
}
