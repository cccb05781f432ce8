# Addresses, tokens and certificates come from the standard CONSUL_* and NOMAD_* variables, so that the providers and
# the commands run here always talk to the same servers, and no token reaches the state.

terraform {
  required_version = ">= 1.9.0, < 2.0.0"

  required_providers {
    consul = {
      source  = "registry.terraform.io/hashicorp/consul"
      version = "2.23.0"
    }
  }
}
