"""Running the mixins around each test and each class of unittest's."""
