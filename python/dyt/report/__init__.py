"""Tables, figures and the HTML page of results. Drawing needs the extra `cli`."""
