package serving

import (
	"github.com/prometheus/client_golang/prometheus"
	"github.com/spf13/pflag"
	certutil "k8s.io/client-go/util/cert"

	"kermo.dev/staging/configfile"
)

var (
	certificateExpiry = prometheus.NewDesc("kermo_certificate_expiration_timestamp_seconds",
		"When the certificate in a flag's file expires. Of a bundle of authorities, the one that lasts longest.", []string{"flag", "file"}, nil)
	certificateLifetime = prometheus.NewDesc("kermo_certificate_lifetime_seconds", "For how long that certificate was issued.", []string{"flag", "file"}, nil)
)

// certificateFlags tells for each flag that names certificates whether they are authorities.
var certificateFlags = map[string]bool{
	"tls-cert-file": false, "etcd-certfile": false, "kubelet-client-certificate": false, "proxy-client-cert-file": false,
	"client-ca-file": true, "etcd-cafile": true, "kubelet-certificate-authority": true, "requestheader-client-ca-file": true,
}

// Certificates reports on the files that the flags name. It reads them at each scrape, since they may be renewed.
func Certificates(flags *pflag.FlagSet) prometheus.Collector {
	return prometheus.CollectorFunc(func(out chan<- prometheus.Metric) {
		for name, authorities := range certificateFlags {
			flag := flags.Lookup(name)
			if flag == nil || flag.Value.String() == "" {
				continue
			}
			text, _ := configfile.ReadText(flag.Value.String()) // whoever uses the file reports that it is unreadable
			certificates, err := certutil.ParseCertsPEM(text)
			if err != nil {
				continue
			}
			chosen := certificates[0]
			for _, other := range certificates[1:] {
				// An old authority stays in its bundle through a rotation, but a chain ends with its first link.
				if other.NotAfter.After(chosen.NotAfter) == authorities {
					chosen = other
				}
			}
			out <- prometheus.MustNewConstMetric(certificateExpiry, prometheus.GaugeValue, float64(chosen.NotAfter.Unix()), name, flag.Value.String())
			out <- prometheus.MustNewConstMetric(certificateLifetime, prometheus.GaugeValue, chosen.NotAfter.Sub(chosen.NotBefore).Seconds(), name, flag.Value.String())
		}
	})
}
