// Package kube is how daemons talk to the API: typed clients and informers that speak protobuf and
// link only the API groups in use, and an event recorder.
//
//	conn, err := kube.Connect(kubeconfigPath, "")
//	pod, err := kube.For[corev1.Pod](conn).In("default").Get(ctx, "web")
//
//	nodes := kube.NewInformer(kube.For[corev1.Node](conn), kube.InformerOptions[corev1.Node]{})
//	nodes.OnChange(func(old, cur *corev1.Node) { ... })
//	go nodes.Run(ctx)
//	err = kube.WaitForSync(ctx, nodes)
//
// A refusal by the server is a *StatusError of k8s.io/apimachinery/pkg/api/errors.
package kube

import (
	"fmt"
	"path/filepath"

	"go.uber.org/zap"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"
	clientcmdv1 "k8s.io/client-go/tools/clientcmd/api/v1"

	"kermo.dev/staging/configfile"
)

// Connect is LoadConfig followed by NewConn.
func Connect(kubeconfig, server string) (*Conn, error) {
	config, err := LoadConfig(kubeconfig, server)
	if err != nil {
		return nil, err
	}
	return NewConn(config)
}

// LoadConfig returns the current context of a kubeconfig. A server that is not empty (the --master
// flag) replaces the file's. With neither, it uses the service account of the pod that it runs in.
func LoadConfig(kubeconfig, server string) (*rest.Config, error) {
	if kubeconfig == "" && server != "" {
		return &rest.Config{Host: server}, nil
	}
	if kubeconfig == "" {
		config, err := rest.InClusterConfig()
		if err != nil {
			return nil, fmt.Errorf("no kubeconfig was given, and there is no pod's service account to use: %w", err)
		}
		return config, nil
	}
	file, err := ReadKubeconfig(kubeconfig)
	if err != nil {
		return nil, err
	}
	if file.CurrentContext == "" && server == "" {
		return nil, fmt.Errorf("kubeconfig %s sets no current-context", kubeconfig)
	}
	overrides := &clientcmd.ConfigOverrides{ClusterInfo: clientcmdapi.Cluster{Server: server}}
	config, err := clientcmd.NewNonInteractiveClientConfig(*file, "", overrides, nil).ClientConfig()
	if err != nil {
		return nil, fmt.Errorf("kubeconfig %s: %w", kubeconfig, err)
	}
	return config, nil
}

// ReadKubeconfig reads a kubeconfig, and resolves the paths in it against its folder.
func ReadKubeconfig(path string) (*clientcmdapi.Config, error) {
	doc, err := configfile.ReadOne(path)
	if err != nil {
		return nil, fmt.Errorf("reading the kubeconfig: %w", err)
	}
	if doc.Kind != "" && doc.Kind != "Config" {
		return nil, doc.Problem("kind", "a kubeconfig is of the kind Config, not %q", doc.Kind)
	}
	warnings, err := doc.Decode(&clientcmdv1.Config{})
	if err != nil {
		return nil, err
	}
	for _, warning := range warnings {
		zap.L().Warn("part of the kubeconfig has no effect", zap.Error(warning))
	}
	file, err := clientcmd.Load(doc.JSON)
	if err != nil {
		return nil, fmt.Errorf("kubeconfig %s: %w", path, err)
	}
	folder, err := filepath.Abs(filepath.Dir(path))
	if err != nil {
		return nil, err
	}
	return file, clientcmd.ResolveConfigPaths(file, folder)
}
