package extensions

import (
	"os"
	"path/filepath"
	"testing"

	"kermo.dev/test/internal/harness"
)

const (
	policies        = registration + "validatingadmissionpolicies"
	bindings        = registration + "validatingadmissionpolicybindings"
	aboutConfigMaps = `matchConstraints: {resourceRules: [{operations: [CREATE, UPDATE], apiGroups: [""], apiVersions: [v1], resources: [configmaps]}]}`
)

func (a api) bind(policy, namespace, rest string) {
	a.t.Helper()
	a.post(bindings, `{metadata: {name: `+namespace+`}, spec: {policyName: `+policy+`, matchResources: {`+within(namespace)+`}, `+rest+`}}`).is(201)
}

func TestAPolicyDeniesWarnsAndAuditsWithItsParameters(t *testing.T) {
	log := filepath.Join(t.TempDir(), "audit.log")
	auditPolicy := harness.WriteFile(t, filepath.Join(t.TempDir(), "audit.yaml"), "apiVersion: audit.k8s.io/v1\nkind: Policy\nrules: [{level: Metadata, verbs: [create]}]\n")
	a := connect(t, start(t, harness.Default, "--audit-log-path="+log, "--audit-policy-file="+auditPolicy).Config())
	denied, warned, lacking := a.namespace("denied", "tier: gold"), a.namespace("warned", "tier: tin"), a.namespace("lacking", "")
	a.post("/api/v1/namespaces/default/configmaps", `{metadata: {name: limit, labels: {limits: keys}}, data: {max: "1"}}`).is(201)
	a.post(policies, `{metadata: {name: keys}, spec: {paramKind: {apiVersion: v1, kind: ConfigMap}, `+aboutConfigMaps+`,
		matchConditions: [{name: counted, expression: "object.metadata.name != 'exempt'"}],
		variables: [{name: count, expression: "size(object.data)"}],
		validations: [
			{expression: "variables.count <= int(params.data.max)", reason: Forbidden,
				messageExpression: "string(variables.count) + ' keys in ' + namespaceObject.metadata.labels.tier"},
			{expression: "oldObject == null || object.data == oldObject.data"}],
		auditAnnotations: [{key: count, valueExpression: "string(variables.count)"}]}}`).is(201)
	a.bind("keys", "denied", `validationActions: [Deny], paramRef: {name: limit, namespace: default, parameterNotFoundAction: Deny}`)
	a.bind("keys", "warned", `validationActions: [Warn, Audit], paramRef: {selector: {matchLabels: {limits: keys}}, namespace: default, parameterNotFoundAction: Deny}`)
	a.bind("keys", "lacking", `validationActions: [Deny], paramRef: {name: limit, parameterNotFoundAction: Deny}`)

	two := func(path string) func() answer {
		return func() answer { return a.post(path+"?dryRun=All", `{metadata: {name: two}, data: {a: b, c: d}}`) }
	}
	a.await(two(denied), 403, "ValidatingAdmissionPolicy 'keys' with binding 'denied' denied request: 2 keys in gold")
	a.await(two(warned), 201, "Validation failed for ValidatingAdmissionPolicy 'keys' with binding 'warned': 2 keys in tin")
	a.await(two(lacking), 422, "no params found")
	a.post(denied, `{metadata: {name: exempt}, data: {a: b, c: d}}`).is(201)
	a.post(denied, `{metadata: {name: one}, data: {a: b}}`).is(201)
	a.patch(denied+"/one", `{data: {a: c}}`).is(422, "failed expression: oldObject == null")
	harness.Eventually(t, "the audit log has the annotations", func() error {
		data, _ := os.ReadFile(log)
		return answer{raw: data}.check(0, `"keys/count":"2"`, `"validation.policy.admission.k8s.io/validation_failure":"[{\"message\":\"2 keys in tin\"`)
	})

	// Without data the variable fails to evaluate, which follows the failure policy.
	empty := func() answer { return a.post(denied+"?dryRun=All", `{metadata: {name: empty}}`) }
	empty().is(422, "no such key: data")
	a.patch(policies+"/keys", `{spec: {failurePolicy: Ignore}}`).is(200).has("metadata.generation", "2")
	a.await(empty, 201)
}

func TestAPolicyCannotReadWhatItsAuthorCannot(t *testing.T) {
	c := cluster(t)
	c.Kubectl(t, "create", "clusterrole", "author", "--verb=create", "--resource=validatingadmissionpolicies")
	c.Kubectl(t, "create", "clusterrolebinding", "author", "--clusterrole=author", "--user=author")
	a := connect(t, c.ConfigFor(t, "author"))
	create := func(spec string) answer {
		return a.post(policies+"?dryRun=All", `{metadata: {name: p}, spec: {`+aboutConfigMaps+`, `+spec+`}}`)
	}
	a.await(func() answer { return create(`validations: [{expression: "true"}]`) }, 201)
	create(`validations: [{expression: "true"}], paramKind: {apiVersion: v1, kind: Secret}`).is(422, "spec.paramKind", "FieldValueForbidden")
	create(`validations: [{expression: "1 +"}]`).is(422, "spec.validations[0].expression")
}
