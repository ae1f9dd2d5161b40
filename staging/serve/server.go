// Package serve is a daemon's own port: health checks, metrics and profiles, behind TLS that reloads
// its certificates and behind access checks that the API server decides.
//
// Server is the whole of it, as the scheduler and the controller manager need it. Its parts (Health,
// NewRegistry, Metrics, Debug, TLSConfig, Authenticator, Authorizer, HTTP) also work alone.
package serve

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"
	authzv1 "k8s.io/api/authorization/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"kermo.dev/staging/kube"
)

// A Server serves /livez, /readyz, /healthz, /metrics, /debug/ and whatever is added to Mux.
type Server struct {
	Health   Health
	Registry *prometheus.Registry
	Mux      *http.ServeMux

	options   Options
	tls       *tls.Config
	authn     *Authenticator
	authz     *Authorizer                      // nil allows only the open paths and system:masters
	clusterCA *kube.Informer[corev1.ConfigMap] // nil unless the client CA comes from the cluster
}

// New checks the options and loads their files. Nothing listens until Run.
func New(o Options) (*Server, error) {
	s := &Server{Registry: NewRegistry(), Mux: http.NewServeMux(), options: o}
	s.Health.Install(s.Mux)
	s.Mux.Handle("/metrics", Metrics(s.Registry))
	if o.Profiling {
		s.Mux.Handle("/debug/", Debug())
	}
	if net.ParseIP(o.BindAddress) == nil {
		return nil, fmt.Errorf("--bind-address %q is not an IP address", o.BindAddress)
	}
	if o.SecurePort < 0 || o.SecurePort > 65535 {
		return nil, fmt.Errorf("--secure-port %d is not between 0 and 65535", o.SecurePort)
	}
	if o.SecurePort == 0 {
		return s, nil
	}
	certificate, err := o.certificate()
	if err != nil {
		return nil, err
	}
	if s.tls, err = TLSConfig(certificate, o.MinVersion, o.CipherSuites); err != nil {
		return nil, err
	}
	if err := s.setUpAccess(); err != nil {
		return nil, err
	}
	return s, nil
}

func (o Options) certificate() (func() *tls.Certificate, error) {
	if o.CertFile == "" && o.KeyFile == "" {
		cert, err := SelfSigned("localhost", "127.0.0.1", "::1")
		return func() *tls.Certificate { return cert }, err
	}
	if o.CertFile == "" || o.KeyFile == "" {
		return nil, errors.New("--tls-cert-file and --tls-private-key-file must be given together")
	}
	cert, err := LoadCertificate(o.CertFile, o.KeyFile)
	if err != nil {
		return nil, fmt.Errorf("loading the serving certificate: %w", err)
	}
	return cert.Get, nil
}

func (s *Server) setUpAccess() error {
	o := s.options
	authnConn, err := delegate("--authentication-kubeconfig", o.AuthenticationKubeconfig)
	if err != nil {
		return err
	}
	authzConn := authnConn
	if o.AuthorizationKubeconfig != o.AuthenticationKubeconfig {
		if authzConn, err = delegate("--authorization-kubeconfig", o.AuthorizationKubeconfig); err != nil {
			return err
		}
	}
	var clientCAs func() *x509.CertPool
	if o.ClientCAFile != "" {
		pool, err := LoadCAPool(o.ClientCAFile)
		if err != nil {
			return fmt.Errorf("--client-ca-file: %w", err)
		}
		clientCAs = pool.Get
	} else if authnConn != nil && !o.SkipLookup {
		clientCAs = s.followClusterCA(authnConn)
	}
	s.authn = NewAuthenticator(clientCAs, authnConn, o.TokenTTL)
	if authzConn != nil {
		s.authz = NewAuthorizer(authzConn, o.AllowedTTL, o.DeniedTTL)
	}
	return nil
}

// delegate connects to the API that reviews requests. It returns nil if there is none.
func delegate(flag, kubeconfig string) (*kube.Conn, error) {
	conn, err := kube.Connect(kubeconfig, "")
	if err != nil && kubeconfig == "" && (os.Getenv("KUBERNETES_SERVICE_HOST") == "" || errors.Is(err, os.ErrNotExist)) {
		zap.L().Warn(flag + " is not set, so callers cannot be reviewed and /metrics is closed to most")
		return nil, nil
	} else if err != nil {
		return nil, fmt.Errorf("%s: %w", flag, err)
	}
	return conn, nil
}

func (s *Server) followClusterCA(conn *kube.Conn) func() *x509.CertPool {
	var current atomic.Pointer[x509.CertPool]
	s.clusterCA = kube.NewInformer(kube.For[corev1.ConfigMap](conn).In(metav1.NamespaceSystem),
		kube.InformerOptions[corev1.ConfigMap]{FieldSelector: "metadata.name=extension-apiserver-authentication"})
	s.clusterCA.OnChange(func(_, cur *corev1.ConfigMap) {
		if pool := x509.NewCertPool(); cur != nil && pool.AppendCertsFromPEM([]byte(cur.Data["client-ca-file"])) {
			current.Store(pool)
		}
	})
	return current.Load
}

// Run serves until ctx ends.
func (s *Server) Run(ctx context.Context) error {
	if s.options.SecurePort == 0 {
		<-ctx.Done()
		return nil
	}
	listener, err := net.Listen("tcp", net.JoinHostPort(s.options.BindAddress, strconv.Itoa(s.options.SecurePort)))
	if err != nil {
		return fmt.Errorf("opening --secure-port: %w", err)
	}
	var background sync.WaitGroup
	defer background.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	if s.clusterCA != nil {
		background.Go(func() { s.clusterCA.Run(ctx) })
	}
	return HTTP(ctx, tls.NewListener(listener, s.tls), http.HandlerFunc(s.guard))
}

func (s *Server) guard(w http.ResponseWriter, r *http.Request) {
	open := slices.ContainsFunc(s.options.AlwaysAllowPaths, func(pattern string) bool {
		prefix, wild := strings.CutSuffix("/"+strings.TrimPrefix(pattern, "/"), "*")
		return r.URL.Path == prefix || wild && strings.HasPrefix(r.URL.Path, prefix)
	})
	if open {
		s.Mux.ServeHTTP(w, r)
		return
	}
	user, err := s.authn.Authenticate(r)
	if err != nil {
		zap.L().Info("refused a caller", zap.String("from", r.RemoteAddr), zap.Error(err))
		http.Error(w, "Unauthorized", http.StatusUnauthorized)
		return
	}
	verb := strings.ToLower(r.Method)
	allowed := slices.Contains(user.Groups, "system:masters")
	if !allowed && s.authz != nil {
		action := authzv1.SubjectAccessReviewSpec{NonResourceAttributes: &authzv1.NonResourceAttributes{Verb: verb, Path: r.URL.Path}}
		if allowed, err = s.authz.Authorize(r.Context(), user, action); err != nil {
			zap.L().Warn("cannot authorize a caller", zap.Error(err))
			http.Error(w, "the API server could not be asked whether this is allowed", http.StatusInternalServerError)
			return
		}
	}
	if !allowed {
		http.Error(w, fmt.Sprintf("forbidden: user %q may not %s %s", user.Username, verb, r.URL.Path), http.StatusForbidden)
		return
	}
	s.Mux.ServeHTTP(w, r)
}

// HTTP serves on a listener, plain or from tls.NewListener, until ctx ends. Requests under way then
// get two seconds to finish.
func HTTP(ctx context.Context, listener net.Listener, handler http.Handler) error {
	errorLog, err := zap.NewStdLogAt(zap.L(), zap.DebugLevel) // mostly handshakes that port scans drop
	if err != nil {
		return err
	}
	// ReadTimeout covers the handshake, the head and the body. It cuts neither a long answer nor an upgraded connection.
	server := &http.Server{Handler: handler, ReadTimeout: 30 * time.Second, IdleTimeout: 90 * time.Second, ErrorLog: errorLog}
	failed := make(chan error, 1)
	go func() { failed <- server.Serve(listener) }()
	select {
	case err := <-failed:
		return fmt.Errorf("serving on %s: %w", listener.Addr(), err)
	case <-ctx.Done():
	}
	grace, cancel := context.WithTimeout(context.WithoutCancel(ctx), 2*time.Second)
	defer cancel()
	if server.Shutdown(grace) != nil {
		return server.Close()
	}
	return nil
}
