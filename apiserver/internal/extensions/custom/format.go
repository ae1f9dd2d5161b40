package custom

import (
	"bytes"

	"k8s.io/apiextensions-apiserver/pkg/apis/apiextensions"
	crdv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	crdv1beta1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1beta1"
	"k8s.io/apimachinery/pkg/util/json"
)

// Upstream stores a definition as v1beta1 JSON, which holds a schema that all
// versions share only once. Both ways lead through the library's internal type.

func toInternal(d *crd) (*apiextensions.CustomResourceDefinition, error) {
	var internal apiextensions.CustomResourceDefinition
	err := crdv1.Convert_v1_CustomResourceDefinition_To_apiextensions_CustomResourceDefinition(d, &internal, nil)
	return &internal, err
}

func encodeDefinition(d *crd) ([]byte, error) {
	internal, err := toInternal(d)
	if err != nil {
		return nil, err
	}
	var stored crdv1beta1.CustomResourceDefinition
	if err := crdv1beta1.Convert_apiextensions_CustomResourceDefinition_To_v1beta1_CustomResourceDefinition(internal, &stored, nil); err != nil {
		return nil, err
	}
	stored.APIVersion, stored.Kind = crdv1beta1.SchemeGroupVersion.String(), "CustomResourceDefinition"
	return json.Marshal(&stored)
}

func decodeDefinition(data []byte) (*crd, error) {
	var d crd
	if head := data[:min(len(data), 100)]; bytes.Contains(head, []byte(`"`+crdv1.SchemeGroupVersion.String()+`"`)) {
		err := json.Unmarshal(data, &d)
		d.APIVersion, d.Kind = "", ""
		return &d, err
	}
	var stored crdv1beta1.CustomResourceDefinition
	if err := json.Unmarshal(data, &stored); err != nil {
		return nil, err
	}
	crdv1beta1.SetObjectDefaults_CustomResourceDefinition(&stored)
	var internal apiextensions.CustomResourceDefinition
	if err := crdv1beta1.Convert_v1beta1_CustomResourceDefinition_To_apiextensions_CustomResourceDefinition(&stored, &internal, nil); err != nil {
		return nil, err
	}
	err := crdv1.Convert_apiextensions_CustomResourceDefinition_To_v1_CustomResourceDefinition(&internal, &d, nil)
	return &d, err
}
