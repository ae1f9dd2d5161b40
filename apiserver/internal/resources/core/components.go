package core

import (
	"context"
	"crypto/tls"
	"fmt"
	"net/http"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"

	"kermo.dev/apiserver/internal/resources/column"
	"kermo.dev/apiserver/internal/resources/declare"
	"kermo.dev/apiserver/internal/rest"
)

type component = corev1.ComponentStatus

// ComponentStatuses reports on etcd, and on the scheduler and controller-manager of the apiserver's own host.
var ComponentStatuses = rest.Virtual[component]{
	Names:       declare.ClusterWide(v1, "componentstatuses", "cs"),
	Deprecation: "v1 ComponentStatus is deprecated in v1.19+",
	List:        probeComponents,
	Columns: []rest.Column[*component]{
		column.Name[*component](),
		column.Text("Status", "Healthy or Unhealthy.", func(c *component) string {
			if c.Conditions[0].Status == corev1.ConditionTrue {
				return "Healthy"
			}
			return "Unhealthy"
		}),
		column.Text("Message", "What the probe found.", func(c *component) string { return c.Conditions[0].Message }),
		column.Text("Error", "Why the probe could not be made.", func(c *component) string { return c.Conditions[0].Error }),
	},
}

func probeComponents(c *rest.Call) ([]*component, error) {
	ctx, cancel := context.WithTimeout(c.Context, 5*time.Second)
	defer cancel()
	var all []*component
	var probes sync.WaitGroup
	probe := func(name string, run func() error) {
		status := &component{Conditions: []corev1.ComponentCondition{{Type: corev1.ComponentHealthy, Status: corev1.ConditionTrue, Message: "ok"}}}
		status.Name = name
		all = append(all, status)
		probes.Go(func() {
			if err := run(); err != nil {
				status.Conditions[0].Status, status.Conditions[0].Message = corev1.ConditionFalse, err.Error()
			}
		})
	}
	probe("controller-manager", func() error { return localHealth(ctx, 10257) })
	probe("etcd-0", func() error { _, err := c.Registry.Store().Revision(ctx); return err })
	probe("scheduler", func() error { return localHealth(ctx, 10259) })
	probes.Wait()
	return all, nil
}

func localHealth(ctx context.Context, port int) error {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, fmt.Sprintf("https://127.0.0.1:%d/healthz", port), nil)
	if err != nil {
		return err
	}
	// Both daemons usually serve a certificate that they signed themselves.
	answer, err := (&http.Transport{TLSClientConfig: &tls.Config{InsecureSkipVerify: true}, DisableKeepAlives: true}).RoundTrip(req)
	if err != nil {
		return err
	}
	defer answer.Body.Close()
	if answer.StatusCode != http.StatusOK {
		return fmt.Errorf("%s answered %s", req.URL, answer.Status)
	}
	return nil
}
