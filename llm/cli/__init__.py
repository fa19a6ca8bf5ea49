"""The command line, one thin file per verb. Each imports its work late, so that --help is instant."""
