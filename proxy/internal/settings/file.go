package settings

import (
	"cmp"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/kube-proxy/config/v1alpha1"

	"kermo.dev/staging/configfile"
)

// setDefaults fills what is null or zero, which is how kubeadm writes "the default".
func setDefaults(c *v1alpha1.KubeProxyConfiguration) {
	c.BindAddress = cmp.Or(c.BindAddress, "0.0.0.0")
	if c.BindAddress == "::" {
		c.HealthzBindAddress = cmp.Or(c.HealthzBindAddress, "[::]:10256")
		c.MetricsBindAddress = cmp.Or(c.MetricsBindAddress, "[::1]:10249")
	}
	c.HealthzBindAddress = cmp.Or(c.HealthzBindAddress, "0.0.0.0:10256")
	c.MetricsBindAddress = cmp.Or(c.MetricsBindAddress, "127.0.0.1:10249")
	c.OOMScoreAdj = cmp.Or(c.OOMScoreAdj, new(int32(-999)))
	c.IPTables.MasqueradeBit = cmp.Or(c.IPTables.MasqueradeBit, new(int32(14)))
	c.NFTables.MasqueradeBit = cmp.Or(c.NFTables.MasqueradeBit, new(int32(14)))
	c.IPTables.LocalhostNodePorts = cmp.Or(c.IPTables.LocalhostNodePorts, new(true))
	c.IPTables.SyncPeriod.Duration = cmp.Or(c.IPTables.SyncPeriod.Duration, 30*time.Second)
	c.NFTables.SyncPeriod.Duration = cmp.Or(c.NFTables.SyncPeriod.Duration, 30*time.Second)
	c.IPVS.SyncPeriod.Duration = cmp.Or(c.IPVS.SyncPeriod.Duration, 30*time.Second)
	t := &c.Conntrack
	t.MaxPerCore, t.Min = cmp.Or(t.MaxPerCore, new(int32(32768))), cmp.Or(t.Min, new(int32(131072)))
	t.TCPEstablishedTimeout = cmp.Or(t.TCPEstablishedTimeout, &metav1.Duration{Duration: 24 * time.Hour})
	t.TCPCloseWaitTimeout = cmp.Or(t.TCPCloseWaitTimeout, &metav1.Duration{Duration: time.Hour})
}

func readFile(path string) (c v1alpha1.KubeProxyConfiguration, doc *configfile.Document, warnings []error, err error) {
	if doc, err = configfile.ReadOne(path); err != nil {
		return c, nil, nil, err
	}
	if want := v1alpha1.SchemeGroupVersion.String(); doc.Kind != "KubeProxyConfiguration" || doc.APIVersion != want {
		return c, nil, nil, doc.Problem("kind", "this is %q of %q, and not KubeProxyConfiguration of %s", doc.Kind, doc.APIVersion, want)
	}
	if warnings, err = doc.Decode(&c); err != nil {
		return c, nil, nil, err
	}
	client, logs := c.ClientConnection, c.Logging
	for _, unused := range []struct {
		field, reason string
		set           bool
	}{
		{"winkernel", "this is Linux", c.Winkernel != v1alpha1.KubeProxyWinkernelConfiguration{}},
		{"windowsRunAsService", "this is Linux", c.WindowsRunAsService},
		{"portRange", "no mode opens ports of its own", c.PortRange != ""},
		{"showHiddenMetricsForVersion", "the set of metrics is fixed", c.ShowHiddenMetricsForVersion != ""},
		{"configSyncPeriod", noRelisted, c.ConfigSyncPeriod.Duration != 0},
		{"clientConnection.qps", fewCalls, client.QPS != 0},
		{"clientConnection.burst", fewCalls, client.Burst != 0},
		{"clientConnection.acceptContentTypes", fewCalls, client.AcceptContentTypes != ""},
		{"clientConnection.contentType", fewCalls, client.ContentType != "" && client.ContentType != "application/vnd.kubernetes.protobuf"},
		{"logging.format", "use --logging-format", logs.Format != "" && logs.Format != "text"},
		{"logging.vmodule", "logs have one level", len(logs.VModule) > 0},
		{"logging.flushFrequency", "logs are not buffered", logs.FlushFrequency.Duration.Duration != 0},
		{"logging.options", "logs go unbuffered to standard error", logs.Options.Text.SplitStream || logs.Options.JSON.SplitStream ||
			!logs.Options.Text.InfoBufferSize.IsZero() || !logs.Options.JSON.InfoBufferSize.IsZero()},
		{"iptables.localhostNodePorts", "only the iptables mode serves node ports on 127.0.0.1",
			c.Mode != "iptables" && c.IPTables.LocalhostNodePorts != nil && *c.IPTables.LocalhostNodePorts},
	} {
		if unused.set {
			warnings = append(warnings, doc.Problem(unused.field, "has no effect: %s", unused.reason))
		}
	}
	setDefaults(&c)
	return c, doc, warnings, nil
}
