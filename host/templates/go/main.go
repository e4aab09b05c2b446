// The plugin is in filter/filter.go.
package main

import _ "guest/bindings/wit_exports"

func main() {}
