package authn

import (
	"time"

	"github.com/prometheus/client_golang/prometheus"
)

const day = 24 * 3600

// CertificateLife shows that some client's certificate is about to expire, though not whose.
var CertificateLife = prometheus.NewHistogram(prometheus.HistogramOpts{
	Name: "apiserver_client_certificate_expiration_seconds", Help: "Life left in the client certificate of each request that had a valid one.",
	Buckets: []float64{0, 1800, 3600, 2 * 3600, 6 * 3600, 12 * 3600, day, 2 * day, 4 * day, 7 * day, 30 * day, 90 * day, 180 * day, 360 * day},
})

// measured passes over refused certificates, with which a stranger could raise an alert.
func (p *peer) measured(now time.Time) *peer {
	if p.err == nil {
		CertificateLife.Observe(p.until.Sub(now).Seconds())
	}
	return p
}
