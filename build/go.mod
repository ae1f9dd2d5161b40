module kermo.dev/build

go 1.26.0

require k8s.io/apimachinery v0.37.2 // indirect

require kermo.dev/staging v0.0.0

replace kermo.dev/staging => ../staging
