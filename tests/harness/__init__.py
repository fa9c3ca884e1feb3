"""What the tests build with: real and scripted workers, small models, and stand-ins for other machines."""
