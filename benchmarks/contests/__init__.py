"""Each benchmark times medloom and a baseline alternately, and yields rows of the table."""
