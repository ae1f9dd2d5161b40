package kube

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"slices"
	"strings"

	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"
)

// LoadUserConfig finds credentials where kubectl does, unless a kubeconfig is given, and returns the
// context's namespace too. Of several files, the first to set something wins.
func LoadUserConfig(kubeconfig, context string) (config *rest.Config, namespace string, err error) {
	rules := clientcmd.NewDefaultClientConfigLoadingRules()
	rules.ExplicitPath = kubeconfig
	merged := clientcmdapi.NewConfig()
	for _, path := range slices.Backward(rules.GetLoadingPrecedence()) {
		file, err := ReadKubeconfig(path)
		if errors.Is(err, fs.ErrNotExist) && kubeconfig == "" {
			continue
		} else if err != nil {
			return nil, "", err
		}
		maps.Copy(merged.Clusters, file.Clusters)
		maps.Copy(merged.AuthInfos, file.AuthInfos)
		maps.Copy(merged.Contexts, file.Contexts)
		merged.CurrentContext = cmp.Or(file.CurrentContext, merged.CurrentContext)
	}
	if len(merged.Contexts) == 0 {
		return nil, "", fmt.Errorf("found no context in %s: give --kubeconfig, or set KUBECONFIG", strings.Join(rules.GetLoadingPrecedence(), ", "))
	}
	chosen := clientcmd.NewNonInteractiveClientConfig(*merged, context, &clientcmd.ConfigOverrides{}, nil)
	if config, err = chosen.ClientConfig(); err != nil {
		return nil, "", err
	}
	namespace, _, err = chosen.Namespace()
	return config, namespace, err
}
