// Package preflight looks for what would make init or join fail halfway, and says how to fix it.
// The checks have kubeadm's names, for --ignore-preflight-errors.
package preflight

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"os"
	"slices"
	"strconv"
	"strings"

	utilnet "k8s.io/apimachinery/pkg/util/net"

	"kermo.dev/bootstrap/internal/files"
	"kermo.dev/bootstrap/internal/service"
)

// Check is one look at the host. Run returns what is wrong with it.
type Check struct {
	Name string
	Run  func() error
}

// Run makes all the checks. The failures of ignored ones come back as warnings.
func Run(checks []Check, ignored []string) (warnings []error, err error) {
	var failures []error
	for _, check := range checks {
		problem := check.Run()
		if problem == nil {
			continue
		}
		problem = fmt.Errorf("[%s] %w", check.Name, problem)
		if slices.ContainsFunc(ignored, func(name string) bool { return strings.EqualFold(name, check.Name) || name == "all" }) {
			warnings = append(warnings, problem)
		} else {
			failures = append(failures, problem)
		}
	}
	if len(failures) > 0 {
		err = fmt.Errorf("this host is not ready (--ignore-preflight-errors=NAME passes over a check):\n%w", errors.Join(failures...))
	}
	return warnings, err
}

// Root checks that we may change the host.
func Root() Check {
	return Check{"IsPrivilegedUser", func() error {
		if os.Geteuid() != 0 {
			return errors.New("this needs root: run it with sudo")
		}
		return nil
	}}
}

// Port checks that nothing listens on a TCP port.
func Port(port int) Check {
	return Check{"Port-" + strconv.Itoa(port), func() error {
		listener, err := net.Listen("tcp", ":"+strconv.Itoa(port))
		if err != nil {
			return fmt.Errorf("port %d is taken: `ss -ltnp sport = %[1]d` shows by what", port)
		}
		return listener.Close()
	}}
}

// OwnAddress checks that etcd will be able to listen at an address.
func OwnAddress(address string) Check {
	return Check{"AdvertiseAddress", func() error {
		listener, err := net.Listen("tcp", net.JoinHostPort(address, "0"))
		if err != nil {
			return fmt.Errorf("%s is not an address of this host: set --apiserver-advertise-address to one that `ip address` shows", address)
		}
		return listener.Close()
	}}
}

// FloatingAddress checks that the neighbours of this host's own address would find the floating one here.
func FloatingAddress(floating, own string) Check {
	return Check{"FloatingAddress", func() error {
		addresses, err := net.InterfaceAddrs()
		for _, address := range addresses {
			if subnet, ok := address.(*net.IPNet); ok && subnet.IP.String() == own && own != floating && subnet.Contains(net.ParseIP(floating)) {
				return nil
			}
		}
		return errors.Join(err, fmt.Errorf("%s is not another address in the subnet of %s: choose an unused one there, or put a balancer at --control-plane-endpoint", floating, own))
	}}
}

// Direct checks that kermoadm's own requests to an apiserver would not be sent to an HTTP proxy.
func Direct(hostPort string) Check {
	return Check{"HTTPProxy", func() error {
		server := &url.URL{Scheme: "https", Host: hostPort}
		proxy, err := utilnet.NewProxierWithNoProxyCIDR(http.ProxyFromEnvironment)(&http.Request{URL: server})
		if proxy != nil {
			err = fmt.Errorf("requests to %s would go through the proxy %s: add the nodes' subnet, or %s, to NO_PROXY", hostPort, proxy.Host, server.Hostname())
		}
		return err
	}}
}

// EmptyFolder checks that a new etcd member would not start on another cluster's data.
func EmptyFolder(path string) Check {
	return Check{"DirAvailable-" + strings.ReplaceAll(path, "/", "-"), func() error {
		entries, _ := os.ReadDir(path)
		if slices.ContainsFunc(entries, func(entry os.DirEntry) bool { return entry.Name() != "lost+found" }) {
			return fmt.Errorf("%s holds data, but its cluster's certificates are not here: restore them, or move the data away", path)
		}
		return nil
	}}
}

// Program checks that a part of Kermo is installed.
func Program(path string) Check {
	return Check{"FileExisting-" + path[strings.LastIndex(path, "/")+1:], func() error {
		if !files.Exists(path) {
			return fmt.Errorf("%s is missing: install Kermo with `make install`", path)
		}
		return nil
	}}
}

// NoOtherKubelet checks that the unit of upstream's package would not run a second kubelet on this
// node's files. Before there are any, it fails and restarts all the time, and holds no port.
func NoOtherKubelet(ctx context.Context) Check {
	return Check{"Service-Kubelet", func() error {
		if service.SystemdStarts(ctx, "kubelet") {
			return errors.New("kubelet.service would run a second kubelet on the same files: run `systemctl disable --now kubelet`, or `kermoadm adopt` if this is a node of kubeadm's")
		}
		return nil
	}}
}

// NoSwap checks what a kubelet with failSwapOn would.
func NoSwap() Check {
	return Check{"Swap", func() error {
		if table, _ := os.ReadFile("/proc/swaps"); strings.Count(string(table), "\n") > 1 {
			return errors.New("swap is on: run `swapoff -a` and take it out of /etc/fstab, or set failSwapOn: false in the KubeletConfiguration")
		}
		return nil
	}}
}
