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
