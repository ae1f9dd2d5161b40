package pki

import (
	"bytes"
	"crypto/x509"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"kermo.dev/bootstrap/internal/config"
	"kermo.dev/bootstrap/internal/layout"
)

var endpoint = config.Endpoint{AdvertiseAddress: "192.0.2.10", BindPort: 6443}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func mustSay(t *testing.T, err error, want string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), want) {
		t.Errorf("the error is %v, want one that says %q", err, want)
	}
}

func newStore(t *testing.T) Store {
	cluster := config.Default().Cluster
	cluster.EncryptionAlgorithm = "ECDSA-P256"
	return Store{Root: layout.Root(t.TempDir()), Cluster: cluster, Now: time.Now()}
}

func ensureAll(s Store) error {
	leaves := s.Leaves("cp1", endpoint)
	if err := s.RefuseOrphans(leaves); err != nil {
		return err
	}
	if err := s.EnsureAuthorities(); err != nil {
		return err
	}
	for _, leaf := range leaves {
		if err := s.Ensure(leaf); err != nil {
			return err
		}
	}
	return s.EnsureKubelet("cp1", "https://"+endpoint.HostPort())
}

func filled(t *testing.T) Store {
	s := newStore(t)
	must(t, ensureAll(s))
	return s
}

func contents(t *testing.T, s Store) map[string]string {
	found := map[string]string{}
	must(t, filepath.WalkDir(string(s.Root), func(path string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		data, err := os.ReadFile(path)
		found[path] = string(data)
		return err
	}))
	return found
}

func verify(t *testing.T, s Store, leaf Leaf) *x509.Certificate {
	t.Helper()
	certificate, err := s.Read(leaf)
	must(t, err)
	authority, err := s.Authority(leaf.Authority)
	must(t, err)
	roots := x509.NewCertPool()
	roots.AddCert(authority)
	if _, err := certificate.Verify(x509.VerifyOptions{Roots: roots, CurrentTime: s.Now, KeyUsages: leaf.template.ExtKeyUsage}); err != nil {
		t.Errorf("%s: %v", leaf.Name, err)
	}
	return certificate
}

// The subjects are those that kubeadm 1.34.3 writes, and one of Kermo's own.
func TestLeavesSatisfyAStrictVerifierWithASlowClock(t *testing.T) {
	subjects := map[string]string{
		"apiserver":                "CN=kube-apiserver",
		"apiserver-kubelet-client": "CN=kube-apiserver-kubelet-client,O=kubeadm:cluster-admins",
		"front-proxy-client":       "CN=front-proxy-client",
		"apiserver-etcd-client":    "CN=kube-apiserver-etcd-client",
		"etcd-server":              "CN=cp1",
		"etcd-peer":                "CN=cp1",
		"etcd-healthcheck-client":  "CN=kube-etcd-healthcheck-client",
		"admin.conf":               "CN=kubernetes-admin,O=kubeadm:cluster-admins",
		"super-admin.conf":         "CN=kubernetes-super-admin,O=system:masters",
		"controller-manager.conf":  "CN=system:kube-controller-manager",
		"scheduler.conf":           "CN=system:kube-scheduler",
		"etcd-ops.conf":            "CN=kermo:etcd-ops",
	}
	s := filled(t)
	s.Now = s.Now.Add(-time.Minute)
	got := map[string]string{}
	for _, leaf := range s.Leaves("cp1", endpoint) {
		certificate := verify(t, s, leaf)
		got[leaf.Name] = certificate.Subject.String()
		if certificate.KeyUsage == 0 || certificate.SubjectKeyId == nil || certificate.AuthorityKeyId == nil {
			t.Errorf("%s lacks a key usage or a key identifier", leaf.Name)
		}
	}
	if !maps.Equal(got, subjects) {
		t.Errorf("the subjects are %v", got)
	}
	for path, data := range contents(t, s) {
		info, err := os.Stat(path)
		must(t, err)
		if (strings.Contains(data, "PRIVATE KEY") || strings.Contains(data, "client-key-data")) && info.Mode().Perm() != 0o600 {
			t.Errorf("%s holds a key and has the mode %v", path, info.Mode())
		}
	}
}

func TestASecondRunChangesNothing(t *testing.T) {
	s := filled(t)
	before := contents(t, s)
	s.Now = s.Now.Add(time.Hour)
	must(t, ensureAll(s))
	if !maps.Equal(before, contents(t, s)) {
		t.Error("a file changed")
	}
}

func TestKubeadmsCertificatesFromAnOutsideCAAreEnough(t *testing.T) {
	s := filled(t)
	removeAuthorities(t, ".key")(s)
	if !s.HasEtcdOpsUser() {
		t.Error("the certificate that was brought for kermo-etcd-ops is not used")
	}
	must(t, os.Remove(s.Root.Path(layout.EtcdOpsKubeconfig)))
	must(t, ensureAll(s))
	if s.HasEtcdOpsUser() {
		t.Error("kermo-etcd-ops is promised a certificate that nobody here can issue")
	}
}

func TestLosingAnyOneFileNeverReplacesAnAuthority(t *testing.T) {
	s := filled(t)
	before := contents(t, s)
	for lost := range before {
		for path, data := range before {
			must(t, os.WriteFile(path, []byte(data), 0o600))
		}
		must(t, os.Remove(lost))
		failure := ensureAll(s)
		for _, kept := range s.shared() {
			if now, err := os.ReadFile(kept); err == nil && string(now) != before[kept] {
				t.Errorf("without %s, %s was replaced (error %v)", lost, kept, failure)
			}
		}
	}
}

func TestALeafIsReissuedWhenItNoLongerServes(t *testing.T) {
	for name, change := range map[string]func(*Store){
		"expired":             func(s *Store) { s.Now = s.Now.AddDate(2, 0, 0) },
		"a name is missing":   func(s *Store) { s.Cluster.APIServer.CertSANs = []string{"new.example"} },
		"the clock ran ahead": func(s *Store) { s.Now = s.Now.Add(-time.Hour) },
	} {
		t.Run(name, func(t *testing.T) {
			s := newStore(t)
			s.Now = s.Now.AddDate(0, 0, -1)
			must(t, s.EnsureAuthorities())
			s.Now = s.Now.AddDate(0, 0, 1)
			s.Cluster.APIServer.CertSANs = []string{"old.example"}
			must(t, ensureAll(s))
			change(&s)
			must(t, ensureAll(s))
			certificate := verify(t, s, s.Leaves("cp1", endpoint)[0])
			for _, host := range append(s.Cluster.APIServer.CertSANs, "old.example", "10.96.0.1", "192.0.2.10") {
				must(t, certificate.VerifyHostname(host))
			}
		})
	}
}

func TestRenewalKeepsNamesAndNeverOutlivesTheAuthority(t *testing.T) {
	s := filled(t)
	s.Now = s.Now.AddDate(9, 6, 0)
	authority, err := s.Authority(ClusterCA)
	must(t, err)
	for _, leaf := range s.Leaves("", config.Endpoint{}) {
		old, err := s.Read(leaf)
		must(t, err)
		must(t, s.Renew(leaf))
		renewed := verify(t, s, leaf)
		if !bytes.Equal(renewed.RawSubject, old.RawSubject) || !slices.Equal(renewed.DNSNames, old.DNSNames) || len(renewed.IPAddresses) != len(old.IPAddresses) {
			t.Errorf("%s is now %v for %v and %v", leaf.Name, renewed.Subject, renewed.DNSNames, renewed.IPAddresses)
		}
		if !renewed.NotAfter.Equal(authority.NotAfter) {
			t.Errorf("%s ends on %v, its authority on %v", leaf.Name, renewed.NotAfter, authority.NotAfter)
		}
	}
}

func TestLeavesAreRenewedFromHalfOfTheirLife(t *testing.T) {
	for name, test := range map[string]struct {
		after     time.Duration
		prepare   func(Store)
		renewed   bool
		complaint string
	}{
		"young":                {after: 4 * time.Minute},
		"past half":            {after: 6 * time.Minute, renewed: true},
		"expired":              {after: 1000 * time.Hour, renewed: true},
		"from a clock ahead":   {after: -time.Hour, renewed: true},
		"on a clock of 1970":   {after: -500000 * time.Hour, complaint: "this host's clock"},
		"with an external CA":  {after: 6 * time.Minute, complaint: "ca.key is not on this host", prepare: removeAuthorities(t, ".key")},
		"from someone else":    {after: 6 * time.Minute, complaint: "was not issued by", prepare: replaceAuthorities(t)},
		"past the CA's ending": {after: 100000 * time.Hour, complaint: "expired on"},
	} {
		t.Run(name, func(t *testing.T) {
			s := newStore(t)
			s.Cluster.CertificateValidity.Duration, s.Cluster.Kermo.FloatingAddress = 10*time.Minute, "192.0.2.100"
			older := s
			older.Now = s.Now.AddDate(0, 0, -1)
			must(t, older.EnsureAuthorities())
			must(t, ensureAll(s))
			if test.prepare != nil {
				test.prepare(s)
			}
			before := contents(t, s)
			s.Now = s.Now.Add(test.after)
			for _, leaf := range s.Leaves("cp1", endpoint) {
				renewed, err := s.RenewIfDue(leaf)
				if test.complaint != "" {
					mustSay(t, err, test.complaint)
					continue
				}
				must(t, err)
				verify(t, s, leaf)
				if again, _ := s.RenewIfDue(leaf); renewed != test.renewed || again {
					t.Errorf("%s: renewed %t, and again %t", leaf.Name, renewed, again)
				}
			}
			after, scheduler := contents(t, s), s.Root.Path(layout.SchedulerKubeconfig)
			if maps.Equal(before, after) == test.renewed {
				t.Errorf("whether files changed should be %t", test.renewed)
			}
			if before[scheduler] != after[scheduler] {
				t.Error("the scheduler's kubeconfig was replaced, which its pod would never see")
			}
		})
	}
}

func removeAuthorities(t *testing.T, suffixes ...string) func(Store) {
	return func(s Store) {
		for _, name := range s.Authorities() {
			for _, suffix := range suffixes {
				must(t, os.Remove(s.Path(name+suffix)))
			}
		}
	}
}

func replaceAuthorities(t *testing.T) func(Store) {
	return func(s Store) {
		removeAuthorities(t, ".key", ".crt")(s)
		must(t, s.EnsureAuthorities())
	}
}

func TestSharedFilesTravelOnlyWithTheKeyAndToAHostWithoutOthers(t *testing.T) {
	first, key := filled(t), NewCertificateKey()
	sealed, err := first.Seal(key)
	must(t, err)

	second := newStore(t)
	mustSay(t, second.Unseal(sealed, NewCertificateKey()), "does not open")
	mustSay(t, second.RequireShared(), "is missing")
	must(t, second.Unseal(sealed, key))
	must(t, ensureAll(second))
	if contents(t, second)[second.Path("etcd/ca.key")] != contents(t, first)[first.Path("etcd/ca.key")] {
		t.Error("the second node has another etcd CA")
	}

	stranger := filled(t)
	before := contents(t, stranger)
	mustSay(t, stranger.Unseal(sealed, key), "differs from the cluster's")
	if !maps.Equal(before, contents(t, stranger)) {
		t.Error("the other cluster's files changed")
	}
}
