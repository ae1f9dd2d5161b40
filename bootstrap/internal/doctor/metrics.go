package doctor

import (
	"bytes"

	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"
)

// Metrics are a daemon's samples by name. Of a histogram there are _sum and _count.
type Metrics map[string][]Sample

// A Sample is one series' value.
type Sample struct {
	Labels map[string]string
	Value  float64
}

// ParseMetrics reads Prometheus's text format.
func ParseMetrics(text []byte) (Metrics, error) {
	parser := expfmt.NewTextParser(model.UTF8Validation)
	families, err := parser.TextToMetricFamilies(bytes.NewReader(text))
	if err != nil {
		return nil, err
	}
	m := Metrics{}
	for name, family := range families {
		for _, series := range family.Metric {
			labels := map[string]string{}
			for _, label := range series.Label {
				labels[label.GetName()] = label.GetValue()
			}
			if h := series.Histogram; h != nil {
				m[name+"_sum"] = append(m[name+"_sum"], Sample{labels, h.GetSampleSum()})
				m[name+"_count"] = append(m[name+"_count"], Sample{labels, float64(h.GetSampleCount())})
			} else {
				m[name] = append(m[name], Sample{labels, series.GetGauge().GetValue() + series.GetCounter().GetValue() + series.GetUntyped().GetValue()})
			}
		}
	}
	return m, nil
}

// Sum adds up the series that have the labels, which are given as name, value, name, value.
func (m Metrics) Sum(name string, labels ...string) (sum float64) {
	for _, sample := range m[name] {
		matches := true
		for i := 0; i < len(labels); i += 2 {
			matches = matches && sample.Labels[labels[i]] == labels[i+1]
		}
		if matches {
			sum += sample.Value
		}
	}
	return sum
}

func (m Metrics) label(name, label string) string {
	if len(m[name]) == 0 {
		return ""
	}
	return m[name][0].Labels[label]
}
