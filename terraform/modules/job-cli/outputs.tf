output "submission" {
  description = "Changes whenever the job is submitted."
  value       = terraform_data.run.id
}

output "default_namespace" {
  description = "Where a job that names no namespace goes. Empty leaves it to NOMAD_NAMESPACE."
  value       = ""
}
