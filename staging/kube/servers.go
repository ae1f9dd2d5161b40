package kube

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"go.uber.org/zap"
	discoveryv1 "k8s.io/api/discovery/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"

	"kermo.dev/staging/configfile"
)

// ServersFileVariable is the environment variable that turns failover on. It names the file in which
// the cluster's API servers are remembered, one host:port a line. Daemons may share the file. It is
// no flag, so that a daemon's upstream twin can take the same command line.
const ServersFileVariable = "KERMO_APISERVERS_FILE"

const (
	// A server leaves the kubernetes Service whenever it is down, and after a power cut it may be the
	// first to return. So this many that have left are remembered too.
	maxDeparted    = 8
	forbiddenPause = 30 * time.Second
)

// A serverList is the addresses that the Conns of a process can fail over to.
type serverList struct {
	path string

	mu        sync.Mutex
	current   []string // as last seen in the API; kept here too, for when the file cannot be written
	complaint string   // the last one logged
}

var serverLists sync.Map // of path to *serverList

func serverListAt(path string) *serverList {
	list, _ := serverLists.LoadOrStore(path, &serverList{path: path})
	return list.(*serverList)
}

// all reads the file anew, as another daemon or an operator may have written it.
func (l *serverList) all() []string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return union(l.current, l.read())
}

func union(first, second []string) (all []string) {
	for _, address := range slices.Concat(first, second) {
		if !slices.Contains(all, address) {
			all = append(all, address)
		}
	}
	return all
}

// read returns what is usable: a damaged file must not keep a daemon from its configured server.
func (l *serverList) read() (addresses []string) {
	data, err := configfile.ReadText(l.path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	for i, line := range strings.Split(string(data), "\n") {
		line, _, _ = strings.Cut(line, "#")
		if line = strings.TrimSpace(line); isAddress(line) {
			addresses = append(addresses, line)
		} else if line != "" && err == nil {
			err = fmt.Errorf("%s:%d: %q is not host:port", l.path, i+1, line)
		}
	}
	if err != nil && err.Error() != l.complaint {
		l.complaint = err.Error()
		zap.L().Warn("cannot read all of the remembered API servers", zap.Error(err))
	}
	return addresses
}

func isAddress(text string) bool {
	host, port, err := net.SplitHostPort(text)
	number, portErr := strconv.ParseUint(port, 10, 16)
	asURL, urlErr := url.Parse("https://" + text)
	return errors.Join(err, portErr, urlErr) == nil && number > 0 && host != "" && asURL.Host == text
}

func (l *serverList) learn(current []string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	stored := l.read()
	all := union(current, stored)
	all = all[:min(len(all), len(current)+maxDeparted)]
	l.current = current
	if slices.Equal(all, stored) {
		return
	}
	if err := replaceFile(l.path, strings.Join(all, "\n")+"\n"); err != nil {
		zap.L().Warn("cannot remember the API servers; after a restart only the configured one may be known", zap.Error(err))
	}
}

func replaceFile(path, content string) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	file, err := os.CreateTemp(filepath.Dir(path), "."+filepath.Base(path))
	if err != nil {
		return err
	}
	_, err = file.WriteString(content)
	if err = errors.Join(err, file.Chmod(0o644), file.Sync(), file.Close()); err == nil {
		err = os.Rename(file.Name(), path)
	}
	if err != nil {
		return errors.Join(err, os.Remove(file.Name()))
	}
	return nil
}

// TrackServers keeps the list of API servers, which all Conns of the process share, equal to the
// endpoints of the kubernetes Service until ctx ends. Without failover it returns at once.
func (c *Conn) TrackServers(ctx context.Context) {
	if c.failover == nil {
		return
	}
	client := For[discoveryv1.EndpointSlice](c).In(metav1.NamespaceDefault)
	selection := metav1.ListOptions{FieldSelector: "metadata.name=kubernetes"}
	learn := func(slice *discoveryv1.EndpointSlice) { c.failover.servers.learn(addressesOf(slice)) }
	warn := sync.OnceFunc(func() {
		zap.L().Warn("without the role kermo:apiserver-finder, failover knows only the API servers in " + c.failover.servers.path)
	})
	list := func(ctx context.Context) (string, error) {
		for {
			meta, err := client.Each(ctx, selection, learn)
			if !apierrors.IsForbidden(err) {
				return meta.ResourceVersion, err
			}
			if warn(); !sleep(ctx, forbiddenPause) {
				return "", err
			}
		}
	}
	client.Follow(ctx, selection, list, func(kind watch.EventType, slice *discoveryv1.EndpointSlice) {
		if kind == watch.Added || kind == watch.Modified {
			learn(slice)
		}
	})
}

func addressesOf(slice *discoveryv1.EndpointSlice) (addresses []string) {
	if len(slice.Ports) == 0 || slice.Ports[0].Port == nil {
		return nil
	}
	port := strconv.Itoa(int(*slice.Ports[0].Port))
	for _, endpoint := range slice.Endpoints {
		for _, ip := range endpoint.Addresses {
			addresses = append(addresses, net.JoinHostPort(ip, port))
		}
	}
	return addresses
}
