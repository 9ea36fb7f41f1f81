"""What is kept between runs, for the user and for each clone. docs/architecture.md has the table."""
