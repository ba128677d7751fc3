"""The report: `data` gathers what it shows, and `page` puts that into one HTML file."""
