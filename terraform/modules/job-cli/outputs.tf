output "submission" {
  description = "Changes whenever the job is submitted."
  value       = terraform_data.run.id
}
