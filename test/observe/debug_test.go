package observe

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/client-go/rest"

	"kermo.dev/test/internal/harness"
)

func TestOnlyAdministratorsProfileAndSetTheLogLevel(t *testing.T) {
	c := harness.Start(t)
	for _, daemon := range []*harness.Daemon{&c.Daemon, c.StartScheduler(t, harness.Default), c.StartControllerManager(t, harness.Default)} {
		as := func(config *rest.Config) rest.Interface {
			config.Host, config.Insecure, config.CAData = daemon.URL, true, nil
			return harness.Clientset(t, config).RESTClient()
		}
		admin, monitor := as(c.Config()), as(c.ConfigFor(t, "monitor", "system:monitoring"))
		harness.Eventually(t, "a monitor reads the metrics", func() error { return monitor.Get().AbsPath("/metrics").Do(t.Context()).Error() })
		for _, request := range []*rest.Request{monitor.Get().AbsPath("/debug/pprof/heap"), monitor.Get().AbsPath("/debug/clients"), monitor.Put().AbsPath("/debug/flags/v").Body([]byte("6"))} {
			if err := request.Do(t.Context()).Error(); !apierrors.IsForbidden(err) {
				t.Errorf("%s answers a monitor: %v", request.URL(), err)
			}
		}
		profile, err := admin.Get().AbsPath("/debug/pprof/goroutine").Param("debug", "1").DoRaw(t.Context())
		if err != nil || !strings.HasPrefix(string(profile), "goroutine profile") {
			t.Errorf("the profile of %s: %v", daemon.URL, err)
		}
		if err := admin.Put().AbsPath("/debug/flags/v").Body([]byte("loud")).Do(t.Context()).Error(); !apierrors.IsBadRequest(err) {
			t.Errorf("%s takes a level that is no number: %v", daemon.URL, err)
		}
		harness.Must(t, admin.Put().AbsPath("/debug/flags/v").Body([]byte("6")).Do(t.Context()).Error())
	}
	c.KubectlWithInput(t, "6\n", "replace", "--raw", "/debug/flags/v", "-f", "-") // as the docs say
	harness.Eventually(t, "the apiserver logs requests", func() error {
		if !strings.Contains(c.Log(), "/debug/flags/v") {
			return errors.New("it does not")
		}
		return nil
	})
}

func TestMadeUpRequestsAddNoSeries(t *testing.T) {
	c := harness.Start(t)
	client := c.Client(t).RESTClient()
	for i := range 20 {
		name := fmt.Sprint("invented", i)
		for _, path := range []string{"/N", "/api/v1/N", "/apis/N/v1/N", "/api/v1/namespaces/N/pods/N", "/api/v1/nodes/N/N"} {
			for _, method := range []string{"GET", "POST", name} {
				stranger := client.Verb(method).AbsPath(strings.ReplaceAll(path, "N", name)).Param("dryRun", name).SetHeader("Impersonate-User", name).SetHeader("Impersonate-Group", "system:masters")
				if stranger.Do(t.Context()).Error() == nil {
					t.Errorf("%s %s succeeds", method, path)
				}
			}
		}
	}
	page, err := client.Get().AbsPath("/metrics").DoRaw(t.Context())
	harness.Must(t, err)
	for line := range strings.Lines(string(page)) {
		if strings.Contains(strings.ToLower(line), "invented") {
			t.Fatal(line)
		}
	}
	if !strings.Contains(string(page), `verb="other"`) {
		t.Error("the requests were not counted")
	}
}
