output "submission" {
  description = "Changes whenever the job is submitted."
  value       = terraform_data.submission.id
}

output "default_namespace" {
  description = "Where a job that names no namespace goes. The provider does not read NOMAD_NAMESPACE for it."
  value       = "default"
}
