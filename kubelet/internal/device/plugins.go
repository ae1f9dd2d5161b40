// Package device serves the device-plugin API: it follows each plugin's devices, offers them as
// extended resources of the node, and gives each to one container at a time.
package device

import (
	"context"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"go.uber.org/zap"
	"google.golang.org/grpc"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	deviceapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"
	registration "k8s.io/kubelet/pkg/apis/pluginregistration/v1"

	"kermo.dev/kubelet/internal/cri"
	"kermo.dev/kubelet/internal/layout"
)

const callTimeout = 30 * time.Second

// Plugins are the node's device plugins.
type Plugins struct {
	log     *zap.Logger
	dirs    layout.Dirs
	changed func()

	mu      sync.Mutex
	plugins map[corev1.ResourceName]*plugin
	ledger  ledger
}

type plugin struct {
	deviceapi.DevicePluginClient
	options *deviceapi.DevicePluginOptions
	healthy map[string]bool // by device ID
}

// Open reads which devices pods hold. changed is called when the node's devices change.
func Open(log *zap.Logger, dirs layout.Dirs, changed func()) (*Plugins, error) {
	p := &Plugins{log: log, dirs: dirs, changed: changed, plugins: map[corev1.ResourceName]*plugin{}}
	return p, p.load()
}

// Serve takes registrations until ctx ends. Plugins have its folder built in, whatever --root-dir is.
func (p *Plugins) Serve(ctx context.Context) error {
	if err := os.MkdirAll(deviceapi.DevicePluginPath, 0o750); err != nil {
		return err
	}
	// A plugin registers again when it sees its socket go.
	entries, _ := os.ReadDir(deviceapi.DevicePluginPath)
	for _, entry := range entries {
		if entry.Type() == fs.ModeSocket {
			if err := os.Remove(filepath.Join(deviceapi.DevicePluginPath, entry.Name())); err != nil && !os.IsNotExist(err) {
				return err
			}
		}
	}
	listener, err := net.Listen("unix", deviceapi.KubeletSocket)
	if err != nil {
		return fmt.Errorf("listening for device plugins: %w", err)
	}
	server := grpc.NewServer()
	deviceapi.RegisterRegistrationServer(server, registrar{ctx: ctx, plugins: p})
	context.AfterFunc(ctx, server.Stop)
	if err := server.Serve(listener); ctx.Err() == nil {
		return err
	}
	return nil
}

type registrar struct {
	deviceapi.UnimplementedRegistrationServer
	ctx     context.Context // of the plugins' streams, which outlive the call
	plugins *Plugins
}

func (r registrar) Register(_ context.Context, req *deviceapi.RegisterRequest) (*deviceapi.Empty, error) {
	if req.Version != deviceapi.Version {
		return nil, fmt.Errorf("the kubelet speaks version %s of the device-plugin API, not %s", deviceapi.Version, req.Version)
	}
	info := &registration.PluginInfo{Name: req.ResourceName, Endpoint: filepath.Join(deviceapi.DevicePluginPath, req.Endpoint)}
	return &deviceapi.Empty{}, r.plugins.Register(r.ctx, info)
}

// Register follows a plugin until ctx or its stream ends.
func (p *Plugins) Register(ctx context.Context, info *registration.PluginInfo) error {
	if !strings.Contains(info.Name, "/") || strings.Contains(info.Name, "kubernetes.io/") {
		return fmt.Errorf("%q is not the name of an extended resource, such as example.com/gpu", info.Name)
	}
	conn, err := cri.Dial(info.Endpoint, callTimeout)
	if err != nil {
		return err
	}
	found, name := &plugin{DevicePluginClient: deviceapi.NewDevicePluginClient(conn)}, corev1.ResourceName(info.Name)
	if found.options, err = found.GetDevicePluginOptions(ctx, &deviceapi.Empty{}, grpc.WaitForReady(true)); err != nil {
		conn.Close()
		return fmt.Errorf("calling the plugin for %s: %w", name, err)
	}
	p.update(func() { p.plugins[name], p.ledger.Resources[name] = found, true })
	go func() {
		defer conn.Close()
		err := p.follow(ctx, found)
		if ctx.Err() == nil {
			p.log.Warn("a device plugin has gone", zap.String("resource", info.Name), zap.Error(err))
		}
		p.update(func() {
			if p.plugins[name] == found {
				delete(p.plugins, name)
			}
		})
	}()
	return nil
}

func (p *Plugins) follow(ctx context.Context, found *plugin) error {
	stream, err := found.ListAndWatch(ctx, &deviceapi.Empty{})
	for err == nil {
		var list *deviceapi.ListAndWatchResponse
		if list, err = stream.Recv(); err == nil {
			p.update(func() {
				found.healthy = map[string]bool{}
				for _, d := range list.Devices {
					found.healthy[d.ID] = d.Health == deviceapi.Healthy
				}
			})
		}
	}
	return err
}

func (p *Plugins) update(change func()) {
	p.mu.Lock()
	change()
	if err := p.save(); err != nil {
		p.log.Error("cannot record the node's devices", zap.Error(err))
	}
	p.mu.Unlock()
	p.changed()
}

// Describe adds the devices to the Node. Those of a plugin that is away count as none.
func (p *Plugins) Describe(n *corev1.Node) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for name := range p.ledger.Resources {
		var all, healthy int64
		if found := p.plugins[name]; found != nil {
			for _, ok := range found.healthy {
				if all++; ok {
					healthy++
				}
			}
		}
		n.Status.Capacity[name] = *resource.NewQuantity(all, resource.DecimalSI)
		n.Status.Allocatable[name] = *resource.NewQuantity(healthy, resource.DecimalSI)
	}
}
