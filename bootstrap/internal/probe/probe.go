// Package probe asks a daemon on this host whether it is well, as the kubelet would.
package probe

import (
	"cmp"
	"context"
	"crypto/tls"
	"fmt"
	"net"
	"net/http"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"
)

// Like the kubelet's probes, these carry nothing and trust the answer with nothing.
var client = &http.Client{Transport: &http.Transport{TLSClientConfig: &tls.Config{InsecureSkipVerify: true}, DisableKeepAlives: true}}

// URL returns where a pod on the host's network tells its readiness or, failing that, its liveness.
func URL(pod *corev1.Pod) (string, error) {
	container := pod.Spec.Containers[0]
	probe := cmp.Or(container.ReadinessProbe, container.LivenessProbe)
	if probe == nil || probe.HTTPGet == nil {
		return "", fmt.Errorf("%s has no HTTP probe by which to tell that it works", pod.Name)
	}
	get := probe.HTTPGet
	port := get.Port.String()
	for _, named := range container.Ports {
		if named.Name == port {
			port = strconv.Itoa(int(named.ContainerPort))
		}
	}
	return strings.ToLower(string(cmp.Or(get.Scheme, corev1.URISchemeHTTP))) + "://" + net.JoinHostPort(cmp.Or(get.Host, "127.0.0.1"), port) + get.Path, nil
}

// Get returns nil if the URL answers 200.
func Get(ctx context.Context, url string) error {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return err
	}
	response, err := client.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return fmt.Errorf("%s answers %s", url, response.Status)
	}
	return nil
}
