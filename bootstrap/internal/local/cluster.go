// Package local runs whole clusters on one Linux machine, with namespaces for nodes.
//
// A cluster is a folder and one tree of control groups. Every process of it is in that tree, and
// every mount and link in a namespace of those processes, so killing them leaves nothing behind.
package local

import (
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"kermo.dev/bootstrap/internal/files"
	"kermo.dev/bootstrap/internal/local/hub"
)

const (
	stateVersion     = 1
	maxControlPlanes = 9
	maxWorkers       = 100
)

// What a cluster keeps in its folder. The state comes last: while it is there, Down can finish.
const (
	kubeconfigFile = "kubeconfig"
	cacheFolder    = "cache" // kubectl's, under `make up`
	logsFolder     = "logs"
	nodesFolder    = "nodes"
	programsFolder = "programs"
	stateFile      = "cluster.json"
)

var contents = []string{kubeconfigFile, cacheFolder, logsFolder, nodesFolder, programsFolder, stateFile}

type state struct {
	Version       int    `json:"version"`
	Cgroup        string `json:"cgroup"`
	ControlPlanes int    `json:"controlPlanes"`
	Workers       int    `json:"workers"`
	Offline       bool   `json:"offline"`
	// Ports maps a port of the nodes to the one that it last had on the host.
	Ports map[int]int `json:"ports"`
}

// Cluster is the local cluster in one folder, which may not exist yet.
type Cluster struct {
	dir   string
	out   io.Writer
	state state
	hub   hub.Client
}

// Open reads the cluster in dir. Progress goes to out.
func Open(dir string, out io.Writer) (*Cluster, error) {
	if dir == "" {
		return nil, errors.New("--dir is empty")
	}
	dir, err := filepath.Abs(dir)
	if err != nil {
		return nil, err
	}
	c := &Cluster{dir: resolve(dir), out: out}
	c.hub = hub.Client{Socket: c.path(nodesFolder, "hub.sock")}
	return c, c.load()
}

// resolve follows the links in a path whose end may be missing.
func resolve(path string) string {
	if resolved, err := filepath.EvalSymlinks(path); err == nil {
		return resolved
	}
	return filepath.Join(resolve(filepath.Dir(path)), filepath.Base(path))
}

func (c *Cluster) load() error {
	c.state = state{Cgroup: c.groupPrefix() + c.folderID(), Ports: map[int]int{}}
	data, err := os.ReadFile(c.path(stateFile))
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	if err := json.Unmarshal(data, &c.state); err != nil {
		return fmt.Errorf("%s is not a local cluster's state: %w", c.path(stateFile), err)
	}
	if c.state.Version != stateVersion || !strings.HasPrefix(c.state.Cgroup, "kermo-") || c.state.Ports == nil {
		return fmt.Errorf("%s is not a local cluster's state of version %d", c.path(stateFile), stateVersion)
	}
	// A folder that was moved keeps its processes. A copy must not take the original's.
	if !strings.HasSuffix(c.state.Cgroup, "-"+c.folderID()) {
		c.state.Cgroup = c.groupPrefix() + c.folderID()
	}
	return nil
}

// A cluster's cgroup is named for the path that it was made at, by which it is found after its
// folder was deleted, and for the folder itself, which tells it from a copy or a successor.
func (c *Cluster) groupPrefix() string {
	digest := sha256.Sum256([]byte(c.dir))
	return fmt.Sprintf("kermo-%x-", digest[:6])
}

func (c *Cluster) folderID() string {
	var info unix.Stat_t
	if unix.Stat(c.dir, &info) != nil {
		return "none"
	}
	return fmt.Sprintf("%x.%x", info.Dev, info.Ino)
}

func (c *Cluster) save() error {
	data, err := json.MarshalIndent(c.state, "", "  ")
	if err != nil {
		return err
	}
	return files.Write(c.path(stateFile), append(data, '\n'), 0o644)
}

func (c *Cluster) exists() bool { return c.state.Version != 0 }

func (c *Cluster) path(names ...string) string {
	return filepath.Join(append([]string{c.dir}, names...)...)
}

// Kubeconfig is the path of the administrator's kubeconfig.
func (c *Cluster) Kubeconfig() string { return c.path(kubeconfigFile) }

// locked runs change while no other command changes the cluster, on freshly read state.
func (c *Cluster) locked(change func() error) error {
	folder, err := os.Open(c.dir)
	if errors.Is(err, fs.ErrNotExist) {
		return change()
	} else if err != nil {
		return err
	}
	defer folder.Close()
	if unix.Flock(int(folder.Fd()), unix.LOCK_EX|unix.LOCK_NB) != nil {
		fmt.Fprintln(c.out, "waiting for another kermoadm that is working in", c.dir)
		if err := unix.Flock(int(folder.Fd()), unix.LOCK_EX); err != nil {
			return fmt.Errorf("locking %s: %w", c.dir, err)
		}
	}
	if err := c.load(); err != nil {
		return err
	}
	return change()
}

func (c *Cluster) mustExist() error {
	if !c.exists() {
		return fmt.Errorf("there is no local cluster in %s: run `kermoadm local up`, or name its folder with --dir", c.dir)
	}
	return nil
}

type node struct {
	name         string
	address      netip.Addr
	controlPlane bool
}

// nodes lists cp1 first.
func (c *Cluster) nodes() []node {
	var nodes []node
	for i := 1; i <= c.state.ControlPlanes; i++ {
		nodes = append(nodes, node{"cp" + strconv.Itoa(i), hub.NodeAddress(10 + i), true})
	}
	for i := 1; i <= c.state.Workers; i++ {
		nodes = append(nodes, node{"w" + strconv.Itoa(i), hub.NodeAddress(100 + i), false})
	}
	return nodes
}

func (c *Cluster) node(name string) (node, error) {
	if err := c.mustExist(); err != nil {
		return node{}, err
	}
	var names []string
	for _, node := range c.nodes() {
		if node.name == name {
			return node, nil
		}
		names = append(names, node.name)
	}
	return node{}, fmt.Errorf("there is no node %q: the nodes are %s", name, strings.Join(names, ", "))
}

// onDisk is the host's path of a file on a node's disk.
func (c *Cluster) onDisk(n node, path string) string { return c.path(nodesFolder, n.name, path) }

// giveToCaller hands a file to the user who ran sudo.
func giveToCaller(path string) error {
	user, userErr := strconv.Atoi(os.Getenv("SUDO_UID"))
	group, groupErr := strconv.Atoi(os.Getenv("SUDO_GID"))
	if userErr != nil || groupErr != nil {
		return nil
	}
	return os.Lchown(path, user, group)
}
