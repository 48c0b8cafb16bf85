"""Which saved call a script resumes, and the check that the resume is exact."""
