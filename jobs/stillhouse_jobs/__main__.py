from stillhouse_jobs.cli import main

main()
