"""From folders of runs to tables and figures."""
