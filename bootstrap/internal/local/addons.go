package local

import (
	"context"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/json"

	"kermo.dev/bootstrap/internal/files"
	"kermo.dev/bootstrap/internal/layout"
	"kermo.dev/bootstrap/internal/manifest"
	"kermo.dev/staging/kube"
)

const metricsImage = "images/" + manifest.MetricsServer + ".tar"

// checkAddons refuses an unknown add-on, or one whose image the nodes would lack.
func (c *Cluster) checkAddons(options Options) error {
	for _, name := range options.With {
		if name != manifest.MetricsServer {
			return fmt.Errorf("--with: %q is not an add-on; there is %s", name, manifest.MetricsServer)
		}
		if _, err := c.findMetricsImage(options.Overrides); err != nil {
			return err
		}
	}
	return nil
}

// findMetricsImage prefers the cluster's own copy.
func (c *Cluster) findMetricsImage(overrides string) (string, error) {
	own, err := layout.Programs()
	if err != nil {
		return "", err
	}
	for _, folder := range []string{c.path(programsFolder), overrides, own} {
		if path := filepath.Join(folder, metricsImage); folder != "" && files.Exists(path) {
			return path, nil
		}
	}
	return "", fmt.Errorf("--with %s: %s lacks %s: run `make build`", manifest.MetricsServer, own, metricsImage)
}

// addAddons returns once they serve.
func (c *Cluster) addAddons(ctx context.Context, options Options) error {
	if !slices.Contains(options.With, manifest.MetricsServer) {
		return nil
	}
	image, err := c.findMetricsImage(options.Overrides)
	if err != nil {
		return err
	}
	// Workers that are added later load the copy as they join.
	if kept := c.path(programsFolder, metricsImage); image != kept {
		if err := c.Load(ctx, image); err != nil {
			return err
		}
		if err := files.Copy(kept, image); err != nil {
			return err
		}
	}
	fmt.Fprintln(c.out, "waiting for the first figures of metrics-server")
	if _, err := c.output(ctx, c.nodes()[0], nil, "kermoadm", "init", "phase", "addon", manifest.MetricsServer, "--config", initConfig); err != nil {
		return err
	}
	return c.await(ctx, c.nodesHaveMetrics)
}

func (c *Cluster) nodesHaveMetrics(ctx context.Context, conn *kube.Conn) error {
	data, err := conn.GetRaw(ctx, "/apis/metrics.k8s.io/v1beta1/nodes")
	if err != nil {
		return err
	}
	var measured metav1.PartialObjectMetadataList
	if err := json.Unmarshal(data, &measured); err != nil {
		return err
	}
	var missing []string
	for _, n := range c.nodes() {
		if !slices.ContainsFunc(measured.Items, func(item metav1.PartialObjectMetadata) bool { return item.Name == n.name }) {
			missing = append(missing, n.name)
		}
	}
	if len(missing) > 0 {
		return fmt.Errorf("metrics-server has no figures of %s: `kubectl logs -n kube-system deployment/metrics-server` says why", strings.Join(missing, ", "))
	}
	return nil
}
