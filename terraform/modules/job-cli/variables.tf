variable "name" {
  description = "The job's ID."
  type        = string
}

variable "file" {
  description = "The path of the job file."
  type        = string
}

variable "variables" {
  description = "The job's variables, as `nomad job run -var` takes them."
  type        = map(string)
}

variable "backup_file" {
  description = "The path of the backup job's file."
  type        = string
  default     = null
}

variable "backup_variables" {
  description = "That job's variables, or null for no such job."
  type        = map(string)
  default     = null
}
