package e2e

import (
	"archive/tar"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/vishvananda/netlink"
	"golang.org/x/net/dns/dnsmessage"
	"golang.org/x/sys/unix"

	"kermo.dev/test/internal/harness"
	"kermo.dev/test/internal/localcluster"
)

// The suite's own network, which has no link out, plays both the host and the internet.
func (c cluster) secondClusterHasUplink(t *testing.T) {
	serveNames(t)
	port := strconv.Itoa(serveRegistry(t, harness.Bin(t, "images/demo.tar")))
	other := cluster{localcluster.Up(t, localcluster.Options{Uplink: true})}
	if nodes := other.Kubectl(t, "get", "nodes", "-o=name"); nodes != "node/cp1" {
		t.Errorf("the second cluster has %q", nodes)
	}

	registry := "registry.example.test:" + port
	harness.WriteFile(t, other.OnDisk("cp1", "/etc/containerd/certs.d/"+registry+"/hosts.toml"), `[host."http://`+registry+`"]`)
	mustContain(t, other.runPod(t, "pulled", registry+"/demo:1", "get", "http://"+registry+"/v2/"), "a registry")

	if _, err := localcluster.Get(c.Transport(t, "w1"), "http://"+harness.HostIP+":"+port+"/v2/"); err == nil {
		t.Error("an offline node reaches the host")
	}
	// The host's own network may well use the cluster's ranges.
	loopback, err := netlink.LinkByName("lo")
	harness.Must(t, err)
	for _, host := range []string{"10.96.7.7", "10.244.77.7", "10.199.0.77"} {
		address := &netlink.Addr{IPNet: netlink.NewIPNet(net.ParseIP(host))}
		harness.Must(t, netlink.AddrAdd(loopback, address))
		url := "http://" + host + ":" + port + "/v2/"
		_, err := localcluster.Get(nil, url)
		harness.Must(t, err)
		if _, err := localcluster.Get(other.Transport(t, "cp1"), url); err == nil {
			t.Errorf("a packet for %s left the cluster", host)
		}
		harness.Must(t, netlink.AddrDel(loopback, address))
	}

	// As after `git clean`: the folder is gone, and the nodes are still running.
	group, bin := other.cgroup(t), filepath.Join(t.TempDir(), "deleted")
	harness.Must(t, errors.Join(os.Rename(other.Dir, bin), os.RemoveAll(filepath.Join(bin, "programs"))))
	other.Local(t, "down")
	if left := cgroupsNamed(t, group); len(left) > 0 {
		t.Errorf("cgroups are left: %v", left)
	}
	c.awaitReach(t, "w1", c.clusterURL(t), c.awaitWeb(t, 3))
}

// serveNames makes every name mean harness.HostIP. Like systemd-resolved it listens on the
// loopback, which no node could reach by itself.
func serveNames(t *testing.T) {
	socket, err := net.ListenPacket("udp", "127.0.0.53:53")
	harness.Must(t, err)
	config := harness.WriteFile(t, filepath.Join(t.TempDir(), "resolv.conf"), "nameserver 127.0.0.53\n")
	harness.Must(t, unix.Mount(config, "/etc/resolv.conf", "", unix.MS_BIND, ""))
	t.Cleanup(func() { harness.Must(t, errors.Join(socket.Close(), unix.Unmount("/etc/resolv.conf", 0))) })
	go func() {
		buffer := make([]byte, 4096)
		for {
			size, client, err := socket.ReadFrom(buffer)
			if err != nil {
				return
			}
			var message dnsmessage.Message
			if message.Unpack(buffer[:size]) != nil || len(message.Questions) != 1 {
				continue
			}
			message.Response, message.RecursionAvailable = true, true
			if question := message.Questions[0]; question.Type == dnsmessage.TypeA {
				message.Answers = []dnsmessage.Resource{{
					Header: dnsmessage.ResourceHeader{Name: question.Name, Class: question.Class},
					Body:   &dnsmessage.AResource{A: [4]byte(net.ParseIP(harness.HostIP).To4())},
				}}
			}
			if answer, err := message.Pack(); err == nil {
				_, _ = socket.WriteTo(answer, client) // the client asks again
			}
		}
	}()
}

// serveRegistry serves the image of an OCI archive under every name and tag, and returns its port.
func serveRegistry(t *testing.T, archive string) int {
	file, err := os.Open(archive)
	harness.Must(t, err)
	defer file.Close()
	members := map[string][]byte{}
	for reader := tar.NewReader(file); ; {
		header, err := reader.Next()
		if errors.Is(err, io.EOF) {
			break
		}
		harness.Must(t, err)
		members[path.Base(header.Name)], err = io.ReadAll(reader)
		harness.Must(t, err)
	}
	var index struct {
		Manifests []struct{ MediaType, Digest string }
	}
	harness.Must(t, json.Unmarshal(members["index.json"], &index))

	send := func(w http.ResponseWriter, digest string) {
		blob := members[strings.TrimPrefix(digest, "sha256:")]
		w.Header().Set("Docker-Content-Digest", digest)
		w.Header().Set("Content-Length", strconv.Itoa(len(blob)))
		_, _ = w.Write(blob) // the puller checks the digest
	}
	mux := http.NewServeMux()
	mux.HandleFunc("/v2/{$}", func(w http.ResponseWriter, _ *http.Request) { fmt.Fprintln(w, "a registry") })
	mux.HandleFunc("/v2/{name}/blobs/{digest}", func(w http.ResponseWriter, r *http.Request) { send(w, r.PathValue("digest")) })
	mux.HandleFunc("/v2/{name}/manifests/{tag}", func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", index.Manifests[0].MediaType)
		send(w, index.Manifests[0].Digest)
	})
	port := harness.Port()
	listener, err := net.Listen("tcp", ":"+strconv.Itoa(port))
	harness.Must(t, err)
	t.Cleanup(func() { listener.Close() })
	go func() { _ = http.Serve(listener, mux) }() // it ends with the listener
	return port
}
