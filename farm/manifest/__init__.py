"""From a manifest, or a lone model, and the command line to the jobs of a build."""

from farm.manifest.flags import parse_dim_flags, parse_expect_flags, parse_pin_flags, parse_set_flags
from farm.manifest.job import Batch, Job, Pins
from farm.manifest.read import read_expect, read_job_names, read_jobs, read_pins
from farm.manifest.sections import Expect, manifest_schema
from farm.manifest.starter import starter_manifest

__all__ = [
    "Batch",
    "Expect",
    "Job",
    "Pins",
    "manifest_schema",
    "parse_dim_flags",
    "parse_expect_flags",
    "parse_pin_flags",
    "parse_set_flags",
    "read_expect",
    "read_job_names",
    "read_jobs",
    "read_pins",
    "starter_manifest",
]
