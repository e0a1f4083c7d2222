"""What hostadam tells the user about a job. Nothing here changes the job."""
