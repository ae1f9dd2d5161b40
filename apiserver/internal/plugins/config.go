package plugins

import (
	"fmt"
	"path/filepath"

	"k8s.io/apiserver/pkg/apis/apiserver"

	"kermo.dev/apiserver/internal/serverconfig"
	"kermo.dev/staging/configfile"
)

// readConfigs returns each plugin's part of an AdmissionConfiguration.
func readConfigs(path string) (map[string]*configfile.Document, error) {
	configs := map[string]*configfile.Document{}
	if path == "" {
		return configs, nil
	}
	config, err := serverconfig.Load[apiserver.AdmissionConfiguration](path)
	if err != nil {
		return nil, err
	}
	for _, plugin := range config.Plugins {
		if position(plugin.Name) < 0 || configs[plugin.Name] != nil {
			return nil, fmt.Errorf("%s: the plugin %q is unknown or is configured twice", path, plugin.Name)
		}
		if configs[plugin.Name], err = readConfig(path, plugin); err != nil {
			return nil, err
		}
	}
	return configs, nil
}

func readConfig(parent string, plugin apiserver.AdmissionPluginConfiguration) (*configfile.Document, error) {
	switch {
	case plugin.Configuration != nil:
		docs, err := configfile.Parse(fmt.Sprintf("%s (the configuration of %s)", parent, plugin.Name), plugin.Configuration.Raw)
		if err != nil || len(docs) == 0 {
			return nil, err
		}
		return docs[0], nil
	case plugin.Path == "":
		return nil, nil
	case filepath.IsAbs(plugin.Path):
		return configfile.ReadOne(plugin.Path)
	}
	return configfile.ReadOne(filepath.Join(filepath.Dir(parent), plugin.Path))
}
