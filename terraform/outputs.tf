output "service" {
  description = "The Consul service whose healthy instances a client can use as seeds."
  value       = var.cluster
  depends_on  = [terraform_data.converged]
}

output "spec_key" {
  description = "The Consul key that holds the counts."
  value       = "${local.prefix}/scaling"
}
