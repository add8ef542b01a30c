"""What users declare: sagas, tools and their options."""
